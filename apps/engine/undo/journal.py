"""Lists, in the target, the loads that can be undone. Each load's rows are in a table of their own."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

NAME = "towpath_undo"
COLUMNS = (
    "claim TEXT PRIMARY KEY, prefix TEXT NOT NULL, run BIGINT NOT NULL, place BIGINT NOT NULL, "
    "stream TEXT NOT NULL, head BIGINT NOT NULL, details TEXT NOT NULL"
)


@dataclass
class Load:
    claim: str
    stream: str
    table: str
    prior: int  # the stream's seq before the load
    state: dict[str, Any] | None  # and its state
    head: int = 0  # the stream's seq for as long as nothing has followed the load
    columns: list[list[str]] = field(default_factory=list)  # name and type; empty if no row changed
    key: list[str] = field(default_factory=list)  # of a merge
    replaces: bool = False
    scope: dict[str, str] = field(default_factory=dict)
    obstacle: str = ""  # why the load cannot be undone


class Journal:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.locate(NAME)
        self.table = self.name.sql

    @property
    def exists(self) -> bool:
        return self.database.has_table(self.name)

    def create(self) -> None:
        """Create the journal. Call this outside a transaction, so that concurrent steps do not block."""
        if self.exists:
            return
        refusal = StepError(
            "no_undo_table",
            f"Undo keeps rows in tables of its own, which connection {self.database.endpoint.name} may "
            f"not create. Grant its user CREATE on the schema {self.name.schema} or, unless this is a "
            "repair, remove `undo`.",
        )
        self.database.create_own_table(self.name, f"CREATE TABLE {self.table} ({COLUMNS})", refusal)

    def name_rows(self, claim: str) -> str:
        """Name a load's table. Its columns are `sign`, 1 for an added row and -1 for a removed one, c0..."""
        return TableName(self.name.schema, f"{NAME}_{claim}").sql

    def add(self, load: Load, prefix: str, run: int) -> None:
        self.database.execute(
            f"INSERT INTO {self.table} SELECT :claim, :prefix, :run, coalesce(max(place), 0) + 1, "
            f":stream, :head, :details FROM {self.table}",
            claim=load.claim,
            prefix=prefix,
            run=run,
            stream=load.stream,
            head=load.head,
            details=json.dumps(asdict(load)),
        )

    def list_loads(self, prefix: str, run: int) -> list[Load]:
        """Return a run's loads, newest first."""
        sql = f"SELECT head, details FROM {self.table} WHERE prefix = :prefix AND run = :run ORDER BY -place"
        found = self.database.query(sql, prefix=prefix, run=run) if self.exists else []
        return [Load(**json.loads(details) | {"head": head}) for head, details in found]

    def move_head(self, stream: str, old: int, new: int) -> None:
        sql = f"UPDATE {self.table} SET head = :new WHERE stream = :stream AND head = :old"
        self.database.execute(sql, stream=stream, old=old, new=new)

    def prune(self, prefix: str, keep: int) -> None:
        sql = f"SELECT run FROM {self.table} WHERE prefix = :prefix GROUP BY run ORDER BY max(place) DESC"
        for (run,) in self.database.query(sql, prefix=prefix)[keep:]:
            self.forget(prefix, run)

    def forget_table(self, prefix: str, table: str) -> None:
        """Forget the runs that loaded a table. A run is undone as a whole, so their other loads go too."""
        found = self.database.query(f"SELECT run, details FROM {self.table} WHERE prefix = :p", p=prefix)
        for run in {run for run, details in found if json.loads(details)["table"] == table}:
            self.forget(prefix, run)

    def forget(self, prefix: str, run: int) -> None:
        sql = f"DELETE FROM {self.table} WHERE prefix = :prefix AND run = :run RETURNING claim"
        for (claim,) in self.database.query(sql, prefix=prefix, run=run):
            self.database.execute(f"DROP TABLE IF EXISTS {self.name_rows(claim)}")
