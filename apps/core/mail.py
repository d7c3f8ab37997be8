"""Mail from the site. Links in it begin with TOWPATH_URL, never with a request's host."""

import logging
from dataclasses import dataclass, field
from smtplib import SMTPRecipientsRefused

from django.conf import settings
from django.core.mail import EmailMessage, get_connection
from django.core.mail.backends import smtp
from django.core.mail.message import sanitize_address

NO_MAIL = "This site cannot send email. A site admin must set EMAIL_URL."
NOT_TAKEN = "The mail server did not take the message. The site's log says why."
MAX_REPLY_LENGTH = 200

Refusals = dict[str, tuple[int, bytes]]  # the server's code and reply, by address

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SendResult:
    accepted: list[str] = field(default_factory=list)
    error: str = ""  # empty only if the server took it for every recipient
    is_final: bool = False  # every refusal was a permanent one


def can_mail() -> bool:
    return bool(settings.TOWPATH_MAIL)


def make_link(path: str) -> str:
    return f"{settings.TOWPATH_URL}{path}"


def send_mail(to: list[str], subject: str, text: str) -> SendResult:
    if not can_mail():
        return SendResult(error=NO_MAIL)
    try:
        refusals = _send(EmailMessage(" ".join(subject.split()), text, to=to))
    except OSError as error:
        logger.error("Mail could not be sent. Check EMAIL_URL: %s", error)
        return SendResult(error=NOT_TAKEN)
    replies = [
        f"The mail server refused {address}: {code} {reply.decode(errors='replace')[:MAX_REPLY_LENGTH]}"
        for address, (code, reply) in refusals.items()
    ]
    return SendResult(
        accepted=[address for address in to if address not in refusals],
        error=" ".join(f"{' '.join(reply.split()).rstrip('.')}." for reply in replies),
        is_final=all(code >= 500 for code, _ in refusals.values()),
    )


def _send(message: EmailMessage) -> Refusals:
    with get_connection() as backend:
        if not isinstance(backend, smtp.EmailBackend):
            backend.send_messages([message])
            return {}
        # Django's own sending drops the refusals, unless every recipient is refused.
        assert backend.connection is not None
        typed = {sanitize_address(address, "utf-8"): address for address in message.to}
        sender, content = sanitize_address(message.from_email, "utf-8"), message.message()
        try:
            refusals = backend.connection.sendmail(sender, list(typed), content.as_bytes(linesep="\r\n"))
        except SMTPRecipientsRefused as error:
            # After a 421 the server hangs up, so those that it had accepted or not heard yet get nothing.
            refusals = dict.fromkeys(typed, list(error.recipients.values())[-1]) | error.recipients
    return {typed[address]: reply for address, reply in refusals.items()}
