"""Creates an S3 client from the connection's settings alone."""

import re
from contextlib import ExitStack
from functools import cache
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES
from botocore.loaders import Loader
from botocore.session import Session

from apps.engine.connectors.files.remote import RemoteStore
from apps.engine.connectors.s3.transport import Transport
from apps.engine.errors import StepError

# Every setting keeps its default, whatever the worker's environment and ~/.aws say.
SETTINGS = {name: (None, None, *rest) for name, (_, _, *rest) in BOTOCORE_DEFAUT_SESSION_VARIABLES.items()}
SETTINGS |= dict.fromkeys(("config_file", "credentials_file"), (None, None, "", None))


@cache
def _make_loader() -> Loader:
    """Return a shared loader, since loading the service model takes longer than most steps' requests."""
    return Loader([Loader.BUILTIN_DATA_PATH], include_default_search_paths=False)


def make_client(store: RemoteStore, closing: ExitStack) -> Any:
    endpoint = store.endpoint
    key, secret = endpoint.username, endpoint.secrets.get("password", "")
    if bool(key) != bool(secret):
        message = f"Connection {endpoint.name} needs both an access key and a secret key, or neither."
        raise StepError("login_failed", message)
    secure = endpoint.options.get("secure") != "false"
    transport = Transport(store, secure=secure)
    closing.callback(transport.close)
    session = Session(SETTINGS)
    session.register_component("data_loader", _make_loader())
    host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
    origin = f"https://{host}" if secure else f"http://{host}"
    named = re.fullmatch(r"s3[.-](?:dualstack\.)?([a-z0-9-]+)\.amazonaws\.com", endpoint.host)
    client = session.create_client(
        "s3",
        region_name=endpoint.options.get("region") or (named[1] if named else "us-east-1"),
        endpoint_url=f"{origin}:{store.port}",
        # With any keys given, even these unused ones, botocore looks for no others.
        aws_access_key_id=key or "anonymous",
        aws_secret_access_key=secret or "anonymous",
        config=Config(
            signature_version="s3v4" if key else UNSIGNED,
            s3={"addressing_style": "path"},
            proxies={},
            defaults_mode="legacy",
            retries={"mode": "standard", "total_max_attempts": 3},
            # Many compatible servers refuse the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
    closing.callback(client.close)
    client.meta.events.register("before-send", transport.send)
    return client
