"""Execute a run inside the command's own process."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.runs.models import Run

WAIT_CHECK_SECONDS = 1

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the run as JSON. Progress goes to standard error."
)


def follow(member: "Member", started: "Run", *, as_json: bool, since: datetime | None = None) -> NoReturn:
    """Execute a foreground run, show its progress, and exit with a code for its status."""
    from apps.execution.actions.verify import verify_after
    from apps.runs.status import ENDED_WELL

    interruption = Interruption()
    ended = execute(member, started, interruption, stderr=as_json, since=since)
    if not interruption.happened and (sequel := verify_after(member=member, run=ended, foreground=True)):
        execute(member, sequel, interruption, stderr=as_json)
    if as_json:
        from apps.nodes.nested_workflows import reveal_errors
        from apps.runs.api.serializers import RunSerializer

        reveal_errors(member, [ended])
        click.echo(json.dumps(RunSerializer(ended).data, indent=2))
    sys.exit(0 if ended.status in ENDED_WELL else 1)


def execute(
    member: "Member",
    started: "Run",
    interruption: "Interruption",
    *,
    stderr: bool,
    since: datetime | None = None,
) -> "Run":
    """Execute a foreground run, show its progress, and return it once it has ended."""
    from apps.core.errors import Refused
    from apps.execution.actions.stop import stop_run
    from apps.execution.wait_reasons import STARTING, WaitReason, explain_run_waits
    from apps.execution.worker.foreground import run_in_foreground
    from apps.ops.cli.progress import Progress
    from apps.runs.status import Status

    with Progress(stderr=stderr, since=since) as progress:
        told: set[WaitReason] = {STARTING}
        ask_at = 0.0

        def show(current: "Run") -> None:
            nonlocal ask_at
            if time.monotonic() >= ask_at:
                ask_at = time.monotonic() + WAIT_CHECK_SECONDS
                for wait in explain_run_waits(member, [current.pk]).get(current.pk, ()):
                    if wait not in told:
                        told.add(wait)
                        progress.say(str(wait))
            if interruption.happened and current.is_active and current.status != Status.STOPPING:
                progress.say("Stopping and rolling back. Press Ctrl-C again to leave at once.")
                with suppress(Refused):  # It has just ended by itself.
                    stop_run(member=member, run=current)
            progress.show(current)

        ended = run_in_foreground(started, on_progress=show)
    progress.print_summary(ended)
    return ended


class Interruption:
    """Records Ctrl-C or SIGTERM, since raising could break a transaction. A second signal exits."""

    def __init__(self) -> None:
        self.happened = False
        signal.signal(signal.SIGINT, self._record)
        signal.signal(signal.SIGTERM, self._record)

    def _record(self, number: int, frame: object) -> None:
        if self.happened:
            # An ordinary exit would wait for the step's thread. Its lease expires like a dead worker's.
            os._exit(1)
        self.happened = True
