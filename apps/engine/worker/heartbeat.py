"""The threads beside a running step, which renew its lease, send its progress and cancel it on Stop."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from apps.engine.definition.durations import to_seconds
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.limits import MAX_SENT_LENGTH
from apps.engine.monitor import FileEvent, Message, Monitor, drain
from apps.engine.worker.endings import MAX_EVENTS, Ended, Ending, Progress
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import BadReport, ClaimLost, Portal, PortalUnreachable

POLL_SECONDS = 0.2  # how soon Stop is noticed
REMOTE_POLL_SECONDS = 0.5
MAX_POLL_SECONDS = 2.0  # the same, when the portal is overloaded
BACKOFF_FACTOR = 10
SAVE_SECONDS = 1.0
FLUSH_RETRY_SECONDS = 0.05
CHARACTERS_PER_SAVE = 1_000_000
# By then the portal has given the node to recovery, and could not deliver a Stop.
SILENCE_IN_LEASES = 2

logger = logging.getLogger(__name__)


class Heartbeat(threading.Thread):
    """This thread only watches the clock and stops the step, so that a slow portal delays no timeout.

    Another calls the portal. Over HTTP, a third sends the progress, so that a long upload delays no Stop.
    """

    def __init__(self, order: Order, portal: Portal, host: Host) -> None:
        super().__init__(name=f"heartbeat-{order.node}", daemon=True)
        self.order, self.portal, self.host, self.monitor = order, portal, host, Monitor()
        self.endpoints: dict[str, Endpoint] = {}  # whose secrets to keep out of all that is sent
        self._timeout = order.timeout
        self._started_at = self._renewed_at = self._heard_at = time.monotonic()
        self._stopped_at: float | None = None
        self._reason: Ending | None = None  # why it stopped the step, unless the portal told it to
        self._ended, self._alarm = threading.Event(), threading.Event()
        self._callers: list[threading.Thread] = []
        self._guard = threading.Lock()  # of the next two
        self._events: list[Message | FileEvent] = []
        self._confirmed = 0  # how many came before those
        self._saved: Progress | None = None
        self._is_save_due = False

    def allow(self, timeout: str) -> None:
        """Restart the timer, and stop the step once this timeout has passed."""
        self._timeout, self._started_at = timeout, time.monotonic()

    def clean(self, text: str) -> str:
        return scrub(text, list(self.endpoints.values()))[:MAX_SENT_LENGTH]

    def explain_stop(self) -> Ending:
        return self._reason or Ending(Ended.STOPPED)

    def end(self) -> None:
        self._ended.set()
        self._alarm.set()
        self.join()
        # A call over HTTP may hang for long, and does no harm if it arrives late.
        for caller in [] if self.order.is_remote else self._callers:
            caller.join()

    def flush(self) -> Progress:
        """Send the events that do not fit in one report, and return the rest. Call it after `end`."""
        deadline = time.monotonic() + self.order.lease_seconds
        while len((progress := self._collect()).events) < len(self._events):
            self._beat()
            if self._send(progress):
                deadline = time.monotonic() + self.order.lease_seconds
            elif time.monotonic() > deadline:
                return replace(progress, events=list(self._events))
            else:
                time.sleep(FLUSH_RETRY_SECONDS)
        return progress

    def run(self) -> None:
        if self._ended.wait(POLL_SECONDS):
            return  # Most steps are short, and need no second connection.
        for work in (self._keep_beating, *([self._keep_saving] if self.order.is_remote else [])):
            self._callers.append(threading.Thread(target=self._call, args=[work], daemon=True))
            self._callers[-1].start()
        while not self._ended.is_set():
            if not self._stopped_at and (reason := self._find_reason()):
                self._reason, self._stopped_at = reason, time.monotonic()
            if self._stopped_at:
                self.monitor.stop()
            if self._is_stuck():
                self._call(self._give_up)
                return
            self._alarm.wait(POLL_SECONDS)
            self._alarm.clear()

    def _call(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self.host.close_thread()

    def _find_reason(self) -> Ending | None:
        now, order = time.monotonic(), self.order
        if now - self._started_at > to_seconds(self._timeout):
            error = f"The step was stopped after its timeout of {self._timeout}."
            advice = "Raise `timeout` if it needs longer."
            return Ending(Ended.TIMED_OUT, error_code="timeout", error=f"{error} {advice}")
        if self.host.is_shutting_down():
            return Ending(Ended.SHUT_DOWN)
        if order.is_remote and now - self._heard_at > SILENCE_IN_LEASES * order.lease_seconds:
            return Ending(Ended.IN_DOUBT, error="Its agent could not reach the portal.")
        return None

    def _is_stuck(self) -> bool:
        if self._stopped_at is None:
            return False
        return time.monotonic() > max(
            self._stopped_at + self.order.lease_seconds / 2, self.monitor.grace_until
        )

    def _give_up(self) -> None:
        """Abandon a step that hangs in a call that cannot be cancelled. Recovery keeps it from committing."""
        ending = self.explain_stop()
        if ending.how is not Ended.TIMED_OUT:
            ending = Ending(Ended.IN_DOUBT, error="The step did not stop when it was told to.")
        self.host.abandon(replace(ending, how=Ended.IN_DOUBT, progress=self._collect()))

    def _keep_beating(self) -> None:
        # Even a cancel can hang. The lease of a step that is stuck must then run out.
        while not (self._ended.is_set() or self._is_stuck()):
            asked_at = time.monotonic()
            if not self._beat() and not self._stopped_at:
                self._stopped_at = time.monotonic()
                self._alarm.set()
            pause = self._choose_pause(time.monotonic() - asked_at)
            if not self.order.is_remote:
                self._save_progress()
            self._ended.wait(pause)

    def _keep_saving(self) -> None:
        while not (self._ended.wait(POLL_SECONDS) or self._is_stuck()):
            self._save_progress()

    def _choose_pause(self, call_seconds: float) -> float:
        """Return the seconds until the next beat, which grow with the time that the last one took.

        At a fixed rate, hundreds of running steps would leave a slow database no time for claims.
        """
        shortest = REMOTE_POLL_SECONDS if self.order.is_remote else POLL_SECONDS
        longest = min(MAX_POLL_SECONDS, self.order.lease_seconds / 4)
        return max(POLL_SECONDS, min(max(shortest, BACKOFF_FACTOR * call_seconds), longest))

    def _beat(self) -> bool:
        """Return whether the step may go on."""
        renew = time.monotonic() - self._renewed_at >= min(SAVE_SECONDS, self.order.lease_seconds / 4)
        try:
            may_go_on = self.portal.beat(renew)
        except ClaimLost:
            return False
        except Exception as error:
            # Should the lease run out meanwhile, recovery decides what happened.
            _note(error)
            return True
        self._heard_at = time.monotonic()
        if renew:
            self._renewed_at, self._is_save_due = self._heard_at, True
        return may_go_on

    def _save_progress(self) -> None:
        if self._is_save_due:
            progress = self._collect()
            if progress == self._saved or self._send(progress):
                self._is_save_due = bool(self._events)

    def _collect(self) -> Progress:
        """Return the counts, and as many of the unconfirmed events as fit in one report."""
        monitor, size, events = self.monitor, 0, []
        with self._guard:
            self._events += [replace(one, text=self.clean(one.text)) for one in drain(monitor.messages)]
            self._events += drain(monitor.file_events)
            for event in self._events[:MAX_EVENTS]:
                if size > CHARACTERS_PER_SAVE:
                    break
                size += len(event.text if isinstance(event, Message) else event.path + event.destination)
                events.append(event)
            return Progress(monitor.progress, monitor.activity, events, self._confirmed)

    def _send(self, progress: Progress) -> bool:
        """Return whether the progress need not be sent again."""
        try:
            if not self.portal.save_progress(progress):
                return False
        except ClaimLost:
            pass
        except BadReport as error:
            if progress.events:
                text = f"The portal refused {len(progress.events):,} log lines or file operations. {error}"
                self.monitor.log(text, logging.WARNING)
        except Exception as error:
            _note(error)
            return False
        with self._guard:
            if (done := progress.start + len(progress.events) - self._confirmed) > 0:
                del self._events[:done]
                self._confirmed += done
            self._saved = replace(progress, events=[], start=self._confirmed)
        return True


def _note(error: Exception) -> None:
    if not isinstance(error, PortalUnreachable):
        logger.error("A heartbeat failed.", exc_info=error)
