"""A base URL with its credentials, for http steps."""

from collections.abc import Mapping
from typing import Any

from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.webclient import Call, WebClient


class WebService(Connector):
    def describe(self) -> str:
        client = WebClient(self.endpoint.access, self.monitor, self.endpoint)
        response = client.send(Call("HEAD", client.locate(""), seconds=10))
        if response.status_code == 401:
            message = f"Connection {self.endpoint.name} was answered with 401. Check its credentials."
            raise StepError("connection_failed", message)
        return f"A web server, which answers {response.status_code} {response.reason_phrase} at the base URL"

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> Reader:
        message = f"Connection {self.endpoint.name} is a web service. Call it with an http step."
        raise StepError("bad_source", message)
