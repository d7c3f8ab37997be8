"""Makes an S3 client that knows only what its connection says, and dials only checked addresses."""

import re
import socket
from contextlib import ExitStack
from functools import cache
from tempfile import NamedTemporaryFile
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES
from botocore.loaders import Loader
from botocore.session import Session

from apps.engine.connectors.remote import ANSWER_SECONDS, CONNECT_SECONDS, RemoteStore
from apps.engine.errors import StepError

# Every setting keeps its default, whatever the worker's environment and ~/.aws say.
SETTINGS = {name: (None, None, *rest) for name, (_, _, *rest) in BOTOCORE_DEFAUT_SESSION_VARIABLES.items()}
SETTINGS |= dict.fromkeys(("config_file", "credentials_file"), (None, None, "", None))


@cache
def _make_loader() -> Loader:
    """Shared, because reading the service's description takes longer than most steps' requests."""
    return Loader([Loader.BUILTIN_DATA_PATH], include_default_search_paths=False)


def make_client(store: RemoteStore, closing: ExitStack) -> Any:
    endpoint, addresses = store.endpoint, store.find_addresses()
    key, secret = endpoint.username, endpoint.secrets.get("password", "")
    if bool(key) != bool(secret):
        message = f"Connection {endpoint.name} needs both an access key and a secret key, or neither."
        raise StepError("login_failed", message)
    verify: bool | str = True
    if certificate := endpoint.options.get("ca_certificate"):
        bundle = closing.enter_context(NamedTemporaryFile("w"))  # noqa: SIM115
        bundle.write(certificate)
        bundle.flush()
        verify = bundle.name
    session = Session(SETTINGS)
    session.register_component("data_loader", _make_loader())
    host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
    origin = f"http://{host}" if endpoint.options.get("secure") == "false" else f"https://{host}"
    named = re.fullmatch(r"s3[.-](?:dualstack\.)?([a-z0-9-]+)\.amazonaws\.com", endpoint.host)
    client = session.create_client(
        "s3",
        region_name=endpoint.options.get("region") or (named[1] if named else "us-east-1"),
        endpoint_url=f"{origin}:{store.port}",
        verify=verify,
        # With any keys given, even these unused ones, botocore looks for no others.
        aws_access_key_id=key or "anonymous",
        aws_secret_access_key=secret or "anonymous",
        config=Config(
            signature_version="s3v4" if key else UNSIGNED,
            s3={"addressing_style": "path"},
            proxies={},
            defaults_mode="legacy",
            connect_timeout=CONNECT_SECONDS,
            read_timeout=ANSWER_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Many compatible servers refuse the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
    closing.callback(client.close)
    manager = client._endpoint.http_session._manager
    manager.pool_classes_by_scheme = {
        scheme: _pin(pool, store, addresses) for scheme, pool in manager.pool_classes_by_scheme.items()
    }
    return client


def _pin(pool: Any, store: RemoteStore, addresses: list[str]) -> type:
    class Pinned(pool.ConnectionCls):  # type: ignore[misc]
        def _new_conn(self) -> socket.socket:
            return store.dial(addresses)

        def connect(self) -> None:
            super().connect()
            store.watch(self.sock)  # TLS has put a new socket in the place of the one that was dialled

    return type(pool.__name__, (pool,), {"ConnectionCls": Pinned})
