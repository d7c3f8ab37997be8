"""Keeps Towpath's own tables from the roles that a web API acts as, such as Supabase's anon.

A schema's default privileges would open each new table to them. Grants to other roles stay, since a backup
or a second connection may rely on them.
"""

from apps.engine.connectors.database import Transactional
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.connectors.sql.ledger import LedgerTable
from apps.engine.connectors.tables import TableName, quote
from apps.engine.errors import StepError

_GRANTS = """
    pg_class c
    CROSS JOIN LATERAL (SELECT DISTINCT grantee FROM aclexplode(relacl) WHERE grantee <> relowner) g
    LEFT JOIN pg_roles r ON r.oid = grantee
"""
_GRANTEE = "coalesce(quote_ident(rolname), 'PUBLIC')"
# Supabase's two, or by a default privilege: everyone, or a role whose rights no ordinary login has.
_IS_OPEN = """(
    rolname IN ('anon', 'authenticated')
    OR grantee IN (
        SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl
        WHERE defaclrole = relowner AND defaclobjtype = 'r' AND defaclnamespace IN (0, relnamespace)
    ) AND CASE WHEN grantee = 0 THEN true ELSE NOT EXISTS (
        SELECT FROM pg_roles login
        WHERE login.rolcanlogin AND NOT login.rolsuper AND login.oid <> relowner
          AND pg_has_role(login.oid, grantee, 'USAGE')
    ) END
)"""
LIST_OPEN_TO = Prepared(f"""
    SELECT {_GRANTEE} FROM {_GRANTS}
    WHERE c.oid = to_regclass(:name) AND NOT relrowsecurity AND rolbypassrls IS NOT TRUE AND {_IS_OPEN}
      AND has_schema_privilege(coalesce(rolname, 'public'), relnamespace, 'USAGE')
    ORDER BY 1
""")
OWN_TABLES = (
    "relname ~ '^towpath_(ledger|undo|undo_[0-9a-f]{32})$' AND relnamespace = to_regnamespace(:schema)"
)
# Every step runs this, and planning the full query takes longer than this one.
FIND_GRANTED = Prepared(f"SELECT 1 FROM pg_class WHERE {OWN_TABLES} AND cardinality(relacl) > 1 LIMIT 1")
# Those who may not read every row of the table `:source`.
_IS_BARRED = """EXISTS (
    SELECT FROM pg_class source WHERE source.oid = to_regclass(:source) AND (
        NOT has_table_privilege(coalesce(rolname, 'public'), source.oid, 'SELECT')
        OR source.relrowsecurity AND rolbypassrls IS NOT TRUE
    )
)"""


def render_revocations(tables: str, grantees: str = _IS_OPEN) -> str:
    """Return a query for the REVOKE statements that tables need. `tables` is a condition on pg_class."""
    return f"""
        SELECT 'REVOKE ALL ON ' || c.oid::regclass || ' FROM ' || {_GRANTEE} || ' CASCADE' FROM {_GRANTS}
        WHERE {tables} AND pg_has_role(relowner, 'USAGE') AND {grantees} ORDER BY 1
    """


def _revoke(database: Transactional, query: str, **parameters: str) -> None:
    if statements := [statement for (statement,) in database.query(query, **parameters)]:
        database.execute("; ".join(statements))


def protect_undo_rows(database: Transactional, rows: str, source: TableName) -> None:
    """Make the rows that are kept for an undo no more readable than the table that they came from."""
    query = render_revocations("c.oid = to_regclass(:rows)", f"({_IS_OPEN} OR {_IS_BARRED})")
    _revoke(database, query, rows=rows, source=source.sql)


def report_open(database: Transactional, name: TableName) -> None:
    if roles := ", ".join(role for (role,) in database.query(LIST_OPEN_TO, name=name.sql)):
        database.monitor.warn(
            f"The schema's default privileges open the new table {name} to {roles}, so a web API such as "
            f"Supabase's may show it to anyone. Unless that is meant, run: "
            f"REVOKE ALL ON {name.sql} FROM {roles}"
        )


class PrivateLedger(LedgerTable):
    def render_streams(self) -> str:
        # A collation need not keep a prefix's streams together, so this steps through the index to each.
        first = f"SELECT min(stream) FROM {self.table}"
        following = f"SELECT ({first} WHERE stream > found.stream) FROM found WHERE stream IS NOT NULL"
        return f"WITH RECURSIVE found(stream) AS ({first} UNION ALL {following}) TABLE found"

    def prepare(self) -> None:
        super().prepare()
        schema = quote(self.name.schema)
        if not self.database.query(FIND_GRANTED, schema=schema):
            return
        try:
            _revoke(self.database, render_revocations(OWN_TABLES), schema=schema)
        except StepError as error:
            # Another step has just revoked the same, or dropped the table.
            if error.code not in ("internal_error_", "undefined_table"):
                raise
