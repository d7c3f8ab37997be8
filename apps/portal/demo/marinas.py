"""Small tenants that share two workflows, and that give Fleet one of each kind of trouble."""

import os
import time
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

from django.conf import settings

from apps.connections.services import add_connection
from apps.execution.actions.start import start_run
from apps.execution.worker.foreground import run_in_foreground
from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant
from apps.portal.demo.backdate import backdate
from apps.workflows.schedules import switch_schedule
from apps.workflows.services import apply_workflow

WORKFLOWS = Path(__file__).parent / "workflows" / "marina"
# What goes wrong on each one's second day.
MARINAS = {
    "Heron Quay": "missing file",
    "Millpond Moorings": "missing file",
    "Otter Lock": "missing file",
    "Kingfisher Basin": "late file",
    "Willow Wharf": "old file",
    "Reedbed Marina": "schedule off",
    "Swan Reach": "",
}


def open_marinas() -> None:
    for number, (name, trouble) in enumerate(MARINAS.items()):
        marina = Marina(name)
        marina.send("berths.csv", rows=40)
        marina.send("fuel-1.csv", rows=25)
        marina.load("berths", "fuel", hours_ago=28 + number)
        if trouble == "missing file":
            (marina.inbox / "berths.csv").unlink()
        elif trouble != "old file":
            marina.send("berths.csv", rows=42)
        if trouble != "late file":
            marina.send("fuel-2.csv", rows=30)
        if trouble == "schedule off":
            switch_schedule(member=marina.member, workflow=marina.workflows["fuel"], enabled=False)
        else:
            marina.load("fuel", hours_ago=4 + number)
        marina.load("berths", hours_ago=4 + number)
        if trouble == "missing file":  # It has come since, so restarting the group puts things right.
            marina.send("berths.csv", rows=42)


class Marina:
    def __init__(self, name: str) -> None:
        tenant = create_tenant(slug=name.split()[0].lower(), name=name, time_zone="Europe/London")
        self.member = member = command_line_member(tenant)
        folder: Path = settings.TOWPATH_HOME / "demo" / tenant.slug
        self.inbox = folder / "inbox"
        self.inbox.mkdir(parents=True, exist_ok=True)
        add_connection(member=member, name="inbox", url=self.inbox.as_uri())
        add_connection(member=member, name="warehouse", url=f"sqlite:///{quote(str(folder))}/warehouse.db")
        self.workflows = {
            path.stem: apply_workflow(member=member, source=path.read_text()).workflow
            for path in sorted(WORKFLOWS.glob("*.yaml"))
        }

    def send(self, name: str, *, rows: int) -> None:
        header = "berth,metres" if name.startswith("berths") else "berth,litres"
        lines = [f"B{row},{6 + row * rows % 17}" for row in range(1, rows + 1)]
        (self.inbox / name).write_text("\n".join([header, *lines, ""]))
        # A load watches a file that has only just been written, in case it is still growing.
        os.utime(self.inbox / name, (time.time() - 60,) * 2)

    def load(self, *names: str, hours_ago: int) -> None:
        for name in names:
            run = start_run(member=self.member, workflow=self.workflows[name], foreground=True)
            backdate(run_in_foreground(run), timedelta(hours=hours_ago))
