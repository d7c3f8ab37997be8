"""Send the due deliveries and the heartbeat. This runs on a worker."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Exists, OuterRef, Q, QuerySet

from apps.alerts.messages import render_body, render_text
from apps.alerts.models import Delivery, Medium
from apps.connections.encryption import decrypt
from apps.connections.endpoints import find_access
from apps.core.db.locks import lock_alerts
from apps.core.mail import SendResult, send_mail
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError
from apps.engine.limits import make_storable
from apps.engine.monitor import Monitor

BATCH_SIZE = 16
CALL_SECONDS = 10
MAX_ANSWER_BYTES = 2**20
LEASE = timedelta(minutes=2)
RETRY_MINUTES = (0.5, 2, 5, 15, 30, 60)

logger = logging.getLogger(__name__)


def find_due(now: datetime) -> QuerySet[Delivery]:
    """Return the deliveries to send: none while a batch is out, so slow channels hold only one process."""
    pending = Delivery.objects.filter(due_at__isnull=False)
    # A recovery must not overtake the alert that it ends, but one full mailbox holds up nobody else's mail.
    ahead = pending.filter(channel=OuterRef("channel"), is_test=False, sent_to=[], pk__lt=OuterRef("pk"))
    busy = pending.filter(leased_until__gt=now)
    may_go = Q(is_test=True) | Q(~Exists(ahead), channel__tenant__suspended_at=None)
    return Delivery.objects.filter(may_go, ~Exists(busy), due_at__lte=now)


def send_due() -> None:
    with lock_alerts() as now:
        batch = list(find_due(now).select_related("channel").order_by("due_at")[:BATCH_SIZE])
        for one in batch:
            one.attempts, one.leased_until = one.attempts + 1, now + LEASE
        Delivery.objects.bulk_update(batch, ["attempts", "leased_until"])
    accesses = [_find_access(one.channel.tenant_id) for one in batch]
    with ThreadPoolExecutor(BATCH_SIZE) as threads:
        results = list(threads.map(_attempt, batch, accesses))
    with lock_alerts() as now:
        for delivery, result in zip(batch, results, strict=True):
            sent_to, error = [*delivery.sent_to, *result.accepted], result.error
            if error and sent_to:
                error += f" It was sent to {', '.join(sent_to)}."
            state, due_at = Delivery.State.FAILED if error else Delivery.State.SENT, None
            can_retry = not (delivery.is_test or result.is_final) and delivery.attempts <= len(RETRY_MINUTES)
            if error and can_retry:
                state = Delivery.State.PENDING
                due_at = now + timedelta(minutes=RETRY_MINUTES[delivery.attempts - 1])
            mine = Delivery.objects.filter(pk=delivery.pk, attempts=delivery.attempts)
            mine.update(
                state=state, due_at=due_at, error=make_storable(error), sent_to=sent_to, leased_until=None
            )


def send_heartbeat() -> None:
    if error := _call("GET", settings.TOWPATH_HEARTBEAT_URL, b"", _find_access(None)):
        logger.error("The heartbeat was not accepted. Check TOWPATH_HEARTBEAT_URL: %s", error)


def _find_access(tenant_id: int | None) -> Access:
    if tenant_id:
        return find_access(tenant_id)
    return Access(trusted=True, portal_urls=tuple(settings.TOWPATH_PORTAL_URLS))


def _attempt(delivery: Delivery, access: Access) -> SendResult:
    channel = delivery.channel
    try:
        if channel.medium == Medium.EMAIL:
            return _mail(delivery)
        url = decrypt(channel.sealed_url, owner=channel.name)["url"]
        return SendResult(error=_call("POST", url, json.dumps(render_body(delivery)).encode(), access))
    except StepError as error:
        return SendResult(error=error.message)
    except Exception as error:
        # The exception's own text may hold the URL.
        logger.error("Delivery %s raised %s", delivery.pk, type(error).__name__)
        return SendResult(
            error=f"Towpath could not send it because of an internal error ({type(error).__name__})."
        )


def _mail(delivery: Delivery) -> SendResult:
    left = [address for address in delivery.channel.recipients if address not in delivery.sent_to]
    return send_mail(left, f"[Towpath] {delivery.subject}", render_text(delivery)) if left else SendResult()


def _call(method: str, address: str, body: bytes, access: Access) -> str:
    # The scheduler imports this module, and has no use for an HTTP client.
    from apps.engine.webclient import Call, WebClient

    client, host = WebClient(access, Monitor()), ""
    try:
        url = client.locate(address)
        host = url.host
        # The client trusts a private address only as that of its connection.
        client = replace(client, connection=Endpoint("", url.scheme, host, url.port))
        headers = {"Content-Type": "application/json"} if body else {}
        call = Call(method, url, headers, body, CALL_SECONDS, MAX_ANSWER_BYTES, follow_redirects=False)
        answer = client.send(call)
    except StepError as error:
        return _redact_host(error.message, host) if host else error.message
    return "" if answer.is_success else f"The server answered {answer.status_code}. Check the URL."


def _redact_host(message: str, host: str) -> str:
    """Redact the host name, in which some services put their key."""
    hidden = re.sub(rf"(The host )?{re.escape(host)}", "the channel's server", message)
    return hidden[0].upper() + hidden[1:]
