"""The agent's main process. It asks the portal for work, and hands that to its children.

It has one thread, so that it can fork at any time.
"""

import gc
import logging
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from uuid import UUID, uuid4

from apps.engine import allowlist
from apps.engine.worker import wire
from apps.engine.worker.deadline import Deadline
from apps.engine.worker.wire import Claim, Code, Failure, Poll, Work
from apps.ops.agent import tasks
from apps.ops.agent.client import Misdirected, Unreachable, choose_backoff
from apps.ops.agent.pool import Pool, Task
from apps.ops.agent.settings import Settings
from apps.ops.supervisor.child import STOP_SIGNALS
from apps.ops.supervisor.roles import HAND_BACK_SECONDS

REQUEST_SLOTS = 12  # apart from those for nodes, so that loads delay no preview and no recovery
REQUESTS_PER_POLL = 2  # so that many quick ones share processes, and only slow ones cause more
POLL_SECONDS = 10  # how long a poll may take
SIGN_OFF_SECONDS = 2
CHECK_SECONDS = 0.25  # how soon a signal is acted on
REMINDER_SECONDS = 600  # between log lines about one outage
BAD_TOKEN_EXIT_CODE = 3
# What nearly every step needs and is slow to import. The drivers would not fit the memory of an idle agent.
PRELOADED = ("apps.engine.columns",)

logger = logging.getLogger(__name__)


class TurnedAway(Exception):
    """The agent cannot go on until a person changes something."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class WrongVersion(Unreachable):
    """The agent waits this out, since it may be the portal that is about to be upgraded or rolled back."""


class Outage:
    """Logs when the portal stops giving work and when it is back, and not each try in between."""

    def __init__(self) -> None:
        self.failures = 0
        self._began_at = self._logged_at = 0.0
        self._logged: type[Unreachable] | None = None

    def note(self, error: Unreachable) -> None:
        now, self.failures = time.monotonic(), self.failures + 1
        if self.failures == 1:
            self._began_at = now
        if type(error) is self._logged and now - self._logged_at < REMINDER_SECONDS:
            return
        if isinstance(error, WrongVersion):
            logger.warning("%s Until then it keeps asking.", error)
        elif self.failures > 1:
            logger.warning("The portal is out of reach: %s. The agent keeps trying.", error)
        else:
            return
        self._logged, self._logged_at = type(error), now

    def end(self) -> None:
        if self._logged:
            logger.warning("The portal accepts the agent, after %.0f s.", time.monotonic() - self._began_at)
        self.failures, self._logged = 0, None


class Agent:
    def __init__(self, settings: Settings, announce: Callable[[str], None]) -> None:
        self._settings, self._announce = settings, announce
        self._deadline = Deadline()
        self._pool = Pool(partial(tasks.perform, settings, self._deadline), settings.client.reconnect)
        self._process, self._outage = uuid4(), Outage()
        self._name = ""  # once the portal has said it
        self._signals = 0
        # Claims that may have been acted on, and whose ending the portal lacks. Only recovery may take them.
        self._unreported: deque[UUID] = deque(maxlen=wire.MAX_SLOTS)

    def run(self) -> None:
        """Work until a signal says to stop, or raise TurnedAway."""
        for number in STOP_SIGNALS:
            # nohup asks us to ignore a hang-up.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._take_signal)
        allowlist.current = self._settings.allowlist
        for module in PRELOADED:
            import_module(module)
        tasks.prepare()
        gc.freeze()  # The garbage collector would otherwise write to every shared page, and so copy it.
        with closing(self._pool):
            try:
                while not self._signals:
                    self._wait(self._poll())
                grace = self._settings.shutdown_seconds
                with suppress(OSError):  # The terminal may have gone.
                    self._announce(f"\nStopping. Work in progress has {grace:g} seconds to finish.")
            finally:
                self._drain()
        with suppress(Unreachable, Failure):
            self._settings.client.post(wire.SIGN_OFF, self._describe(), seconds=SIGN_OFF_SECONDS)

    def _take_signal(self, number: int, frame: object) -> None:
        self._signals += 1
        self._deadline.set(self._settings.shutdown_seconds)  # here, since a poll may be hanging

    def _poll(self) -> float:
        """Ask for work and start it. Return the seconds until the next poll."""
        try:
            work = self._fetch_work()
        except Unreachable as error:
            if isinstance(error, Misdirected) and not self._name:
                raise TurnedAway(f"The agent cannot use the portal: {error}.") from None
            self._outage.note(error)
            return choose_backoff(self._outage.failures, error)
        self._outage.end()
        if not self._name:
            self._name, concurrency = work.agent, self._settings.concurrency
            self._announce(f"The agent {work.agent} is ready (concurrency {concurrency})")
        for task in work.claims + work.questions:
            self._start(task)
        return work.pause_seconds

    def _fetch_work(self) -> Work:
        try:
            reply = self._settings.client.post(wire.POLL, self._describe(), seconds=POLL_SECONDS)
        except Failure as failure:
            if failure.code is Code.BAD_TOKEN:
                raise TurnedAway(failure.detail, BAD_TOKEN_EXIT_CODE) from None
            if failure.code is Code.WRONG_VERSION:
                raise WrongVersion(failure.detail, failure.retry_after) from None
            raise Misdirected(failure.detail.rstrip(".")) from None
        try:
            work: Work = wire.decode(Work, reply)
        except Failure:
            raise Misdirected("its answer is not Towpath's. Check --url, and any proxy on the way") from None
        return work

    def _describe(self) -> bytes:
        settings, every = self._settings, self._pool.tasks
        claims = [task.id for task in every if isinstance(task, Claim)]
        free = max(settings.concurrency - len(claims), 0)
        poll = Poll(
            process=self._process,
            version=wire.get_version(),
            host=socket.gethostname() or "unknown",
            pid=os.getpid(),
            concurrency=settings.concurrency,
            free_slots=free,
            free_spare_slots=max(settings.concurrency + settings.spares - len(claims) - free, 0),
            free_request_slots=max(min(REQUEST_SLOTS - (len(every) - len(claims)), REQUESTS_PER_POLL), 0),
            holding=[*claims, *self._unreported][: 2 * wire.MAX_SLOTS] if self._outage.failures else None,
        )
        return wire.encode(Poll, poll)

    def _start(self, task: Task) -> None:
        if task in self._pool.tasks or task.id in self._unreported:
            return
        try:
            self._pool.start(task)
        except OSError as error:
            self._report_death(task, f"The agent could not start a process: {error.strerror}.")

    def _wait(self, seconds: float) -> None:
        """Wait until the time is up or a signal comes or, unless the portal is down, a slot is free."""
        deadline = time.monotonic() + seconds
        while True:
            has_freed = self._collect(min(max(deadline - time.monotonic(), 0), CHECK_SECONDS))
            if self._signals or time.monotonic() >= deadline or (has_freed and not self._outage.failures):
                return

    def _collect(self, seconds: float) -> bool:
        ended = list(self._pool.collect(seconds))
        for task, is_reported, death in ended:
            if isinstance(task, Claim) and not is_reported:
                self._unreported.append(task.id)
            if death:
                self._report_death(task, death)
        return bool(ended)

    def _report_death(self, task: Task, cause: str) -> None:
        logger.warning("%s: %s", tasks.describe(task), cause)
        with suppress(Unreachable, Failure):  # Then its lease runs out, which only takes longer.
            self._settings.client.post(*tasks.make_death_notice(task, cause), seconds=SIGN_OFF_SECONDS)

    def _drain(self) -> None:
        """Let the children finish or hand their steps back. A second signal cuts that short."""
        self._deadline.set(self._settings.shutdown_seconds)
        while self._pool.tasks and self._signals < 2 and not self._deadline.has_passed(HAND_BACK_SECONDS):
            self._collect(CHECK_SECONDS)
