"""The processes under test, and noticing those that die when no fault killed them."""

import os
import re
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from apps.ops.agent.pool import PROCESS_NAME
from tests.faults.proxy import Proxy
from tests.support.processes import Process, Towpath, start_agent_process
from tests.support.waiting import wait_for

# What an agent logs of a step's process that ended by itself, or by any signal but the soak's.
STEP_DEATH = re.compile(r".*step's process (?:ended|hung|was killed by signal (?!9\b)).*")
GIVEN_UP = re.compile(r"(Node \d+) did not stop when it was told to")


class Service:
    """One `towpath` command, which is started again after it is killed, as an init system would."""

    def __init__(self, towpath: "Towpath | AgentMachine", name: str, *arguments: object) -> None:
        self.towpath, self.name, self.arguments = towpath, name, arguments
        self.busy = threading.Lock()  # held during a fault
        self.history: list[Process] = []
        self.deaths: list[str] = []
        self._known: dict[int, str] = {}
        self._killed: set[int] = set()
        self._spares: set[int] = set()
        self.launch()

    @property
    def process(self) -> Process:
        return self.history[-1]

    def launch(self) -> None:
        self.history.append(self.towpath.start(*self.arguments))

    def wait_until_ready(self) -> None:
        while True:
            wait_for(lambda: " is ready" in self.process.output or self.process.popen.poll(), timeout=180)
            if "cannot use its database" not in self.process.output:
                break
            self.process.kill()
            self.launch()
        self.process.wait_until_ready()
        self._known = {}
        self.note_deaths()

    def note_deaths(self) -> None:
        living = self.process.members()
        # A spare process ends when it has been idle. One that crashes shows by its traceback.
        gone = self._known.keys() - living - self._spares
        self._spares = set(filter(_may_be_spare, living))
        self.deaths += [f"{self.name} {pid}: {self._known[pid]}" for pid in gone]
        self._known = living

    def owns(self, pid: int) -> bool:
        with suppress(ProcessLookupError):
            # One that was killed stays in the group until its parent notices.
            return pid not in self._killed and os.getpgid(pid) == self.process.popen.pid
        return False

    def kill_member(self, pid: int) -> None:
        self.note_deaths()
        if self._known.pop(pid, None):
            self._killed.add(pid)
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: pid not in self.process.members())

    def kill(self) -> None:
        self.note_deaths()
        self.process.kill()


class AgentMachine:
    """Where a remote agent's process runs. It has none of the portal's settings, and a link to cut."""

    def __init__(self, portal_url: str, token: str, home: Path, stack: ExitStack) -> None:
        self.link = stack.enter_context(Proxy(portal_url))
        self._token, self._home, self._stack = token, home, stack

    def start(self, *arguments: object) -> Process:
        process = start_agent_process(self.link.url, self._token, self._home, *arguments)
        self._stack.callback(process.close)
        return process


class AgentService(Service):
    def __init__(self, machine: AgentMachine, name: str, *arguments: object) -> None:
        super().__init__(machine, name, *arguments)
        self.link = machine.link
        self.given_up: list[str] = []

    def excuse_slow_stops(self) -> None:
        """Accept that the steps so far may have lost their process for not stopping within half a lease.

        Under faults, Stop can meet one that is still importing its drivers, or waiting for the portal.
        """
        self.given_up = [node for one in self.history for node in GIVEN_UP.findall(one.output)]

    def list_steps(self) -> list[int]:
        return [pid for pid, command in self.process.members().items() if command.startswith(PROCESS_NAME)]

    def note_deaths(self) -> None:
        """Its children come and go, so its log says which of them died."""
        lines = [line for one in self.history for line in STEP_DEATH.findall(one.output)]
        self.deaths = [line for line in lines if not any(f"{node}:" in line for node in self.given_up)]
        codes = [one.popen.poll() for one in self.history]
        self.deaths += [
            f"{self.name}: exit code {code}" for code in codes if code not in (None, -signal.SIGKILL)
        ]


def _may_be_spare(pid: int) -> bool:
    """A spare process takes its name only once it runs, which on a busy machine is a while after the fork."""
    try:
        name, _, fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    except OSError:
        return True  # It has ended since it was listed.
    started = int(fields.split()[19]) / os.sysconf("SC_CLK_TCK")
    return name.endswith("(towpath-spare") or time.clock_gettime(time.CLOCK_BOOTTIME) - started < 2
