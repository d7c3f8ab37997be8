from types import SimpleNamespace

import psycopg
import pytest

from apps.core.db.indexes import TrigramIndex
from apps.runs.models import Run


@pytest.mark.parametrize(("role", "indexes"), [("tester", 1), ("pg_monitor", 0)])
def test_the_search_index_is_left_out_where_its_extension_cannot_be_added(postgres_url, role, indexes):
    editor = SimpleNamespace(connection=SimpleNamespace(vendor="postgresql"), quote_name=str)
    with psycopg.connect(postgres_url) as database:
        database.execute(f"CREATE TABLE runs_run (note text); ALTER TABLE runs_run OWNER TO {role}")
        database.execute(f"GRANT CREATE ON SCHEMA public TO {role}; SET ROLE {role}")

        database.execute(TrigramIndex(fields=["note"], name="search").create_sql(Run, editor))

        assert database.execute("SELECT FROM pg_indexes WHERE indexname = 'search'").rowcount == indexes
