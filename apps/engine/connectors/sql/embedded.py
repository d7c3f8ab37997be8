"""The base class of databases that are one file, opened inside the worker's process."""

from functools import cached_property
from pathlib import Path
from uuid import UUID

from apps.engine import guard
from apps.engine.connectors.database import Database
from apps.engine.job import Table


class EmbeddedDatabase(Database):
    temporary_schema = "temp"
    one_writer = True
    _read_only = False
    _throwaway = False  # a temporary database stands in for a file that a test run must not create

    @cached_property
    def path(self) -> Path:
        return guard.resolve_path(self.endpoint)

    def set_read_only(self) -> None:
        self._read_only = True

    def begin_test_run(self, claim: UUID) -> None:
        self._throwaway = self._is_new()
        self.begin()

    def _is_new(self) -> bool:
        return not self.path.exists() and self.path.parent.is_dir()

    def _describe_file(self, product: str, list_tables: str) -> str:
        if self._is_new():
            return "No file is there yet. The first load will create it"
        self._read_only = True
        tables = len(self.query(list_tables))
        return f"{product}, {tables:,} {'table' if tables == 1 else 'tables'}"

    def _identify_in_file(self, table: str, identity: str) -> Table:
        """Lock the whole file, whichever table is written."""
        name, qualify = self.endpoint.name, self.endpoint.qualify
        key = qualify(f"{self.system}:{self.path}")
        return Table(key, f"{name}: the whole file", qualify(identity), f"{name}: {table}")
