"""Unpacks what a release stored, and points it at the test's own folder and servers.

The portal's times are moved to the last hour or two, so that no export or log has expired.
It edits only what the release wrote, before today's code sees it, so no later change can outdate it.
"""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zipfile import ZipFile

from tests.upgrade.workflows import DATABASES

SNAPSHOTS = Path(__file__).with_name("snapshots")
ROOT = Path("/tmp/towpath-snapshot")  # where each was made
LOADS = (
    "sources",
    *(f"into-{name}" for name in (*DATABASES, "folder")),
    "rejects",
    "masked_rejects",
    "flow",
    "moved",
)
TABLES = ("appended", "by_id", "by_run", "merged", "replaced", "drops", "merged_drops")
API_TIME = re.compile(r'(?<=")\d{4}-\d\d-\d\dT[\d:.]+Z(?=")')


def read_tables(world, connection):
    return {table: sorted(map(str, world.query(connection, f"SELECT * FROM {table}"))) for table in TABLES}


def unpack(snapshot, folder, world):
    """Returns what the release said about its site."""
    with tarfile.open(snapshot) as archive:
        archive.extractall(folder, filter="data")
    for name in world.ports:
        world.query(name, (folder / f"{name}.sql").read_text())
    with ZipFile(folder / "backup.zip") as backup:
        members = {name: backup.read(name) for name in backup.namelist()}
    manifest = json.loads(members["manifest.json"])
    # By whole hours, which the dashboards count in.
    hour = timedelta(hours=1)
    age = (datetime.now(UTC) - datetime.fromisoformat(manifest["taken_at"])) // hour * hour

    def shift(text):
        return text and str(datetime.fromisoformat(text) + age)

    with closing(sqlite3.connect(folder / "home/private/towpath.sqlite3")) as portal, portal:
        portal.row_factory = sqlite3.Row
        times = _shift_site(portal, shift)
        connections = [dict(row) for row in portal.execute("SELECT * FROM connections_connection")]
        portal.executemany(
            "UPDATE connections_connection SET path = :path, port = :port WHERE id = :id",
            [_relocate(row, folder, world) for row in connections],
        )

    manifest |= {"home": str(folder / "home"), "taken_at": shift(manifest["taken_at"])}
    members["manifest.json"] = json.dumps(manifest)
    for label, table in manifest["tables"].items():
        lines = []
        for line in members[f"tables/{label}"].splitlines():
            row = dict(zip(table["fields"], json.loads(line), strict=True))
            row |= {
                name: shift(row[name]) for owner, name in times if owner == label.lower().replace(".", "_")
            }
            row = _relocate(row, folder, world) if label == "connections.Connection" else row
            lines.append(json.dumps([*row.values()]) + "\n")
        members[f"tables/{label}"] = "".join(lines)
    with ZipFile(folder / "backup.zip", "w") as backup:
        for name, content in members.items():
            backup.writestr(name, content)

    facts = (folder / "facts.json").read_text()
    return json.loads(API_TIME.sub(lambda at: shift(at[0]).replace(" ", "T").replace("+00:00", "Z"), facts))


def _relocate(connection, folder, world):
    if port := world.ports.get(connection["name"]):
        return connection | {"port": port}
    return connection | {"path": connection["path"].replace(str(ROOT), str(folder))}


def _shift_site(portal, shift):
    """Returns each table and column that holds times."""
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    times = portal.execute(f"{columns} WHERE t.type = 'table' AND c.type = 'datetime'").fetchall()
    # They keep the audit trail from being changed.
    triggers = portal.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
    for name, _ in triggers:
        portal.execute(f"DROP TRIGGER {name}")
    portal.create_function("shift", 1, shift)
    for table, column in times:
        portal.execute(f'UPDATE {table} SET "{column}" = shift("{column}")')
    for _, definition in triggers:
        portal.execute(definition)
    return times
