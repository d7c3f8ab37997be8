"""The portal's own database as Supabase has it: behind a pooler, and with default grants."""

import psycopg

from tests.support.processes import Towpath

SUPABASE = """
    DO 'BEGIN CREATE ROLE anon; EXCEPTION WHEN duplicate_object THEN END';
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon;
    CREATE TABLE not_ours ()
"""
SCRIPT = """
from django.db import connection
from django.http import QueryDict
from apps.core.db.locks import Space, lock_tenant
from apps.exports.services import start_export
from apps.ops import database
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel
from apps.runs.web.exports import RunSource
from apps.tenants.models import Tenant
from django.contrib.auth.models import User

def count_locks():
    sql = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND classid = %s"
    return connection.cursor().execute(sql, [Space.MIGRATIONS.key().number >> 32]).fetchone()[0]

database.migrate()
with database.migration_lock():
    held = count_locks()
user = User.objects.create(username="ada")
member = make_trusted_member(Tenant.objects.create(slug="acme", name="Acme"), Channel.BROWSER, user)
export = start_export(source=RunSource(user, member), format="csv", query=QueryDict(), for_scripts=True)
with lock_tenant(member.tenant_id):
    prepared = connection.cursor().execute("SELECT count(*) FROM pg_prepared_statements").fetchone()[0]
print(held, count_locks(), export.state, prepared)
"""


def test_a_site_behind_a_pooler_migrates_privately_and_exports(postgres_url, pgbouncer, redis_url, tmp_path):
    site = {"TOWPATH_HOME": tmp_path, "DATABASE_URL": pgbouncer.route(postgres_url), "REDIS_URL": redis_url}
    with psycopg.connect(postgres_url, autocommit=True) as direct, Towpath(cwd=tmp_path, **site) as towpath:
        direct.execute(SUPABASE)

        printed = towpath.run("manage", "shell", "--no-imports", "--command", SCRIPT).stdout

        granted = "SELECT DISTINCT table_name FROM information_schema.table_privileges WHERE grantee = 'anon'"
        assert direct.execute(granted).fetchall() == [("not_ours",)]
    assert printed.split() == ["1", "0", "streaming", "0"]
