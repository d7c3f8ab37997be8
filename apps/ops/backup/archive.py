"""The backup format: a zip file that can be restored on SQLite or PostgreSQL."""

from datetime import datetime
from pathlib import Path

from django.conf import settings
from pydantic import BaseModel

MANIFEST = "manifest.json"
TABLES = "tables/"  # a file for each, with a JSON array for each row
FILES = "files/"  # the file storage
DATABASES = "databases/"  # the SQLite files that the site keeps for tenants, by tenant id
PRIVATE = "private/"
PRIVATE_FILES = ("programs.toml", "demo_logins.json")


class Table(BaseModel):
    fields: list[str]
    rows: int
    last_id: int  # the highest id ever assigned, which may be a deleted row's


class Manifest(BaseModel):
    taken_at: datetime
    was_running: bool
    home: Path
    migrations: set[tuple[str, str]]
    keys: list[str]  # generated keys only: keys from the environment stay in the site's secret store
    tables: dict[str, Table] = {}
    files: int = 0

    def describe(self) -> str:
        rows = sum(table.rows for table in self.tables.values())
        return f"{rows:,} rows and {self.files:,} files, as of {self.taken_at:%Y-%m-%d %H:%M:%S} UTC"


def list_site_databases() -> dict[int, Path]:
    found = settings.TOWPATH_HOME.glob("tenants/*/warehouse.db")
    return {int(path.parent.name): path for path in found if path.parent.name.isdecimal()}
