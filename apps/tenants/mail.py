"""Mail from the site. Links in it begin with TOWPATH_URL, never with what a request says."""

import logging

from django.conf import settings
from django.core.mail import send_mail

logger = logging.getLogger(__name__)


def can_mail() -> bool:
    return bool(settings.TOWPATH_MAIL)


def make_link(path: str) -> str:
    return f"{settings.TOWPATH_URL}{path}"


def try_to_mail(to: str | list[str], subject: str, text: str) -> bool:
    if not can_mail():
        return False
    try:
        return bool(send_mail(" ".join(subject.split()), text, None, [to] if isinstance(to, str) else to))
    except OSError as error:
        logger.error("Mail could not be sent. Check EMAIL_URL: %s", error)
        return False
