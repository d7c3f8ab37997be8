"""Database triggers that refuse to change or remove an entry of the audit trail."""

from typing import Any

from django.db import connections

TABLE = "permissions_auditevent"
REFUSAL = "The audit trail is append-only."
_ABORT = f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
SQLITE_TRIGGERS = {
    "audit_no_update": f"BEFORE UPDATE ON {TABLE}",
    "audit_no_delete": f"BEFORE DELETE ON {TABLE}",
    # INSERT OR REPLACE deletes without firing the trigger above.
    "audit_no_replace": f"BEFORE INSERT ON {TABLE} WHEN EXISTS (SELECT 1 FROM {TABLE} WHERE id = NEW.id)",
}
INSTALL = {
    "sqlite": [f"CREATE TRIGGER IF NOT EXISTS {name} {on} {_ABORT}" for name, on in SQLITE_TRIGGERS.items()],
    "postgresql": [
        "CREATE OR REPLACE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE integrity_constraint_violation USING MESSAGE = '{REFUSAL}'; END $$",
        f"CREATE OR REPLACE TRIGGER audit_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {TABLE} "
        "EXECUTE FUNCTION audit_refuse()",
    ],
}
REMOVE = {
    "sqlite": [f"DROP TRIGGER IF EXISTS {name}" for name in SQLITE_TRIGGERS],
    "postgresql": [f"DROP TRIGGER IF EXISTS audit_append_only ON {TABLE}"],
}


def install(using: str, **signal: Any) -> None:
    """Create the triggers. It runs after each migration, since SQLite drops them when it alters a table."""
    _execute(using, INSTALL)


def remove(using: str) -> None:
    _execute(using, REMOVE)


def _execute(using: str, statements: dict[str, list[str]]) -> None:
    connection = connections[using]
    if TABLE in connection.introspection.table_names():
        with connection.cursor() as cursor:
            for statement in statements[connection.vendor]:
                cursor.execute(statement)
