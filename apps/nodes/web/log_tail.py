"""The lines that an open log lacks. They come with the page's poll, so viewers share them."""

from typing import Any

from django.core.exceptions import BadRequest
from rest_framework.exceptions import ValidationError

from apps.core.errors import Invalid
from apps.nodes.web.log_query import LogQuery
from apps.portal.web import watches as watch
from apps.runs.web.parts import RunPanel


class RunLogTail(RunPanel):
    """A hidden panel. static/nodes/log.js sets its query, and moves its lines into the log."""

    id = "log-tail"
    template_name = "nodes/log_tail.html"
    watches = (watch.audit, watch.log)

    def get_context(self) -> dict[str, Any]:
        try:
            query = LogQuery(self.request.member, self.run, self.request.GET)
        except (Invalid, ValidationError) as error:
            raise BadRequest(str(error)) from None
        return {**super().get_context(), **query.read_page()}
