"""A real mail server for the site."""

from contextlib import contextmanager
from email import message_from_bytes

from aiosmtpd.controller import Controller

from tests.support.programs import free_port


class Mailbox:
    def __init__(self, refusals):
        self.refusals = refusals
        self.mails = []  # each one's recipients and subject

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refusals:
            return self.refusals[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append((envelope.rcpt_tos, message_from_bytes(envelope.content)["Subject"]))
        return "250 OK"


@contextmanager
def serve_mail(settings, refusals=()):
    """`refusals` gives the server's reply to each address that it does not take."""
    port = free_port()
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.TOWPATH_MAIL, settings.EMAIL_HOST, settings.EMAIL_PORT = {"EMAIL_PORT": port}, "127.0.0.1", port
    server = Controller(Mailbox(dict(refusals)), hostname="127.0.0.1", port=port)
    server.start()
    try:
        yield server.handler
    finally:
        server.stop()
