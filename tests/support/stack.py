"""Where the portal under test keeps its state.

By default that is SQLite and the embedded broker. With TOWPATH_TEST_STACK=production it is PostgreSQL and
Redis, on servers of their own because tenants may not connect to the portal's.
"""

import os
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.servers import Postgres, Redis

STACK = os.environ.get("TOWPATH_TEST_STACK") or "embedded"
if STACK not in ("embedded", "production"):
    raise pytest.UsageError(f"TOWPATH_TEST_STACK is {STACK!r}. Use embedded or production.")

PRODUCTION = STACK == "production"
postgres, redis = Postgres(), Redis()

embedded_only = pytest.mark.skipif(PRODUCTION, reason="runs with the embedded stack")


@contextmanager
def running():
    with ExitStack() as servers:
        if PRODUCTION:
            servers.enter_context(postgres.running())
            servers.enter_context(redis.running())
        yield
