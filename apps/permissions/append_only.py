"""Database triggers that refuse to change or remove an entry of the audit trail.

A tenant's entries may be removed once an entry of the site, which never can be, records its deletion.
"""

from typing import Any

from django.db import connections, transaction

TABLE = "permissions_auditevent"
REFUSAL = "The audit trail is append-only."
TENANT_DELETION = "tenant.delete"
_ABORT = f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
# This names no other table, since SQLite cannot alter a table that another's trigger names.
_DELETION = f"FROM {TABLE} WHERE tenant_id IS NULL AND action = '{TENANT_DELETION}'"
SQLITE_TRIGGERS = {
    "audit_no_update": f"BEFORE UPDATE ON {TABLE}",
    "audit_no_delete": f"BEFORE DELETE ON {TABLE} WHEN (SELECT 1 {_DELETION} "
    "AND json_extract(details, '$.id') = OLD.tenant_id ORDER BY id DESC LIMIT 1) IS NULL",
    # INSERT OR REPLACE deletes without firing the trigger above.
    "audit_no_replace": f"BEFORE INSERT ON {TABLE} WHEN EXISTS (SELECT 1 FROM {TABLE} WHERE id = NEW.id)",
}
_RAISE = f"RAISE integrity_constraint_violation USING MESSAGE = '{REFUSAL}';"
REMOVE = {
    "sqlite": [f"DROP TRIGGER IF EXISTS {name}" for name in SQLITE_TRIGGERS],
    "postgresql": [
        f"DROP TRIGGER IF EXISTS {name} ON {TABLE}" for name in ("audit_append_only", "audit_no_delete")
    ],
}
INSTALL = {
    "sqlite": [
        *REMOVE["sqlite"],
        *(f"CREATE TRIGGER {name} {on} {_ABORT}" for name, on in SQLITE_TRIGGERS.items()),
        # Altering a table also forgets its deleted ids. A tenant that took one would have an erasable trail.
        "UPDATE sqlite_sequence SET seq = max(seq, (SELECT "
        f"coalesce(max(json_extract(details, '$.id')), 0) {_DELETION})) WHERE name = 'tenants_tenant'",
    ],
    "postgresql": [
        "CREATE OR REPLACE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN {_RAISE} END $$",
        f"CREATE OR REPLACE TRIGGER audit_append_only BEFORE UPDATE OR TRUNCATE ON {TABLE} "
        "EXECUTE FUNCTION audit_refuse()",
        "CREATE OR REPLACE FUNCTION audit_check_delete() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF EXISTS (SELECT tenant_id FROM erased EXCEPT SELECT (details ->> 'id')::bigint {_DELETION} "
        f"AND details ->> 'id' IS NOT NULL) THEN {_RAISE} END IF; RETURN NULL; END $$",
        f"CREATE OR REPLACE TRIGGER audit_no_delete AFTER DELETE ON {TABLE} REFERENCING OLD TABLE AS erased "
        "EXECUTE FUNCTION audit_check_delete()",
    ],
}


def install(using: str, **signal: Any) -> None:
    """Create the triggers. It runs after each migration, since SQLite drops them when it alters a table."""
    _execute(using, INSTALL)


def remove(using: str) -> None:
    _execute(using, REMOVE)


def _execute(using: str, statements: dict[str, list[str]]) -> None:
    connection = connections[using]
    if TABLE in connection.introspection.table_names():
        with transaction.atomic(using), connection.cursor() as cursor:
            for statement in statements[connection.vendor]:
                cursor.execute(statement)
