"""Parse the portal's PostgreSQL timestamps in C. Django's own loader is Python, and slows long lists."""

from datetime import UTC, datetime
from typing import Any

from psycopg.types.datetime import TimestamptzLoader


class UtcLoader(TimestamptzLoader):
    timezone = UTC  # Django keeps a connection's loader if it has the connection's zone.

    def load(self, data: Any) -> datetime:
        try:
            return datetime.fromisoformat(str(data, "ascii")).astimezone(UTC)
        except (ValueError, OverflowError):  # psycopg explains a value such as infinity.
            return super().load(data).astimezone(UTC)
