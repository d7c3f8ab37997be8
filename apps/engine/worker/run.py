"""Run one order to its end. Workers, the `towpath run` command and remote agents all come through here."""

import errno
import logging
from dataclasses import replace

from apps.engine.errors import CommitInDoubt, FileAwaited, StepError, Stopped
from apps.engine.worker.attempt import Attempt
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.host import Host
from apps.engine.worker.orders import ApplyLog, ListItems, ListTables, Order, Probe, RunStep
from apps.engine.worker.portal import BadReport, ClaimLost, Portal, PortalUnreachable
from apps.engine.worker.traces import format_trace

logger = logging.getLogger(__name__)


def run_order(order: Order, portal: Portal, host: Host) -> Ending:
    """Return how the node ended, for the caller to report. A failure of the step is not raised."""
    attempt = Attempt(order, portal, host)
    heartbeat = attempt.heartbeat
    heartbeat.start()
    try:
        ending = _do_work(attempt)
    except Exception as error:
        attempt.disconnect()
        ending = heartbeat.explain_stop() if isinstance(error, Stopped) else explain_error(error, order.node)
    finally:
        heartbeat.end()
    if ending.how is Ended.UNCLAIMED:
        return ending
    return replace(
        ending,
        progress=heartbeat.flush(),
        warnings=[*map(heartbeat.clean, ending.warnings)],
        error=heartbeat.clean(ending.error),
        tables_read=attempt.monitor.tables_read,
    )


def _do_work(attempt: Attempt) -> Ending:
    from apps.engine.worker import replicate, steps  # They load Arrow.

    match work := attempt.order.work:
        case RunStep():
            return steps.run_step(work, attempt)
        case ListItems():
            return steps.list_items(work, attempt)
        case Probe():
            return steps.probe_for_work(attempt)
        case ListTables():
            return replicate.list_tables(work, attempt)
        case ApplyLog():
            return replicate.apply_log(work, attempt)


def explain_error(error: Exception, node: int) -> Ending:
    """Return the ending of a node whose work raised this error."""
    if isinstance(error, ClaimLost):
        return Ending(Ended.UNCLAIMED)
    if isinstance(error, CommitInDoubt):
        return Ending(Ended.IN_DOUBT, error=f"The target did not answer the commit. {error}".strip())
    if isinstance(error, PortalUnreachable):
        return Ending(Ended.IN_DOUBT, error=str(error) or "The portal was out of reach.")
    # It may have committed before it made this report, so only the ledger can tell.
    if isinstance(error, BadReport):
        return Ending(Ended.IN_DOUBT, error=f"The portal refused a report from its agent. {error}")
    trace = format_trace(error)
    if isinstance(error, StepError):
        failed = Ending(Ended.FAILED, error_code=error.code, error=error.message, trace=trace)
        if isinstance(error, FileAwaited):
            return replace(
                failed, how=Ended.AWAITING_FILE, awaited=error.what, is_under_way=error.is_under_way
            )
        return failed
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"The worker cannot write its temporary files: {error.strerror}. Make room, or set TMPDIR."
        return Ending(Ended.FAILED, error_code="disk_full", error=message, trace=trace)
    logger.error("Node %s failed with an internal error:\n%s", node, trace)
    message = f"Towpath could not run this step because of an internal error ({type(error).__name__})."
    return Ending(Ended.BROKEN, error_code="internal_error", error=message, trace=trace)
