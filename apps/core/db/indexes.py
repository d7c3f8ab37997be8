"""The indexes behind search boxes."""

from typing import Any

from django.db import models

from apps.core.db.search import render_non_ascii

# PostgreSQL may lack the extension, or the role the right to add it. Searches then work, only more slowly.
CREATE = """
DO $$ BEGIN
    CREATE EXTENSION IF NOT EXISTS pg_trgm;
    CREATE INDEX {name} ON {table} USING gin ({columns}) WITH (gin_pending_list_limit = 256);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_file OR undefined_object THEN
    RAISE WARNING USING MESSAGE = 'Searches will be slow without the extension pg_trgm: ' || SQLERRM;
END $$
"""


class TrigramIndex(models.Index):
    """Serves `match_text` on each of its fields on PostgreSQL. SQLite has nothing of the kind."""

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return "SELECT 1"
        quote = schema_editor.quote_name
        columns = (quote(model._meta.get_field(name).column) for name in self.fields)
        return CREATE.format(
            name=quote(self.name),
            table=quote(model._meta.db_table),
            columns=", ".join(f"UPPER({column}::text) gin_trgm_ops" for column in columns),
        )

    def remove_sql(self, model: Any, schema_editor: Any, **options: Any) -> Any:
        return f"DROP INDEX IF EXISTS {schema_editor.quote_name(self.name)}"


class NonAsciiIndex(TrigramIndex):
    """Lists the rows with text outside ASCII, for the searches that trigrams alone cannot serve."""

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return "SELECT 1"
        quote = schema_editor.quote_name
        columns = (quote(model._meta.get_field(name).column) for name in self.fields)
        tests = (render_non_ascii(f"{column}::text") for column in columns)
        table = quote(model._meta.db_table)
        return f"CREATE INDEX {quote(self.name)} ON {table} (id) WHERE {' OR '.join(tests)}"
