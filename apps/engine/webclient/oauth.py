"""Keeps an OAuth 2 access token valid, taking turns with all who use the same credentials."""

import threading
import time
from dataclasses import replace
from uuid import uuid4

import httpx

from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, cite
from apps.engine.monitor import Monitor
from apps.engine.secret_store import TURN_SECONDS, SecretStore, Tokens
from apps.engine.web_credentials import OAuthSettings
from apps.engine.webclient.exchange import Call, send_once
from apps.engine.webclient.rate_limits import BUSY_STATUSES, TOO_LONG, Backoff
from apps.engine.webclient.token_request import TokenAnswer, make_calls

MAX_QUEUE_SECONDS = 5 * TURN_SECONDS
QUIET_SECONDS = 1  # A shorter wait for the turn is not logged.
MAX_REASON_LENGTH = 300


class OAuthSession:
    """The tokens of one connection. Several threads may use it."""

    def __init__(self, settings: OAuthSettings, connection: Endpoint, monitor: Monitor) -> None:
        self.settings, self.connection, self.monitor = settings, connection, monitor
        self._tokens = Tokens()
        self._lock = threading.Lock()
        self._failure: StepError | None = None
        self._subject = f"The token URL of connection {connection.name}"

    def obtain(self, *, refused: Tokens | None = None) -> Tokens:
        """Return an access token that is not about to expire, and is newer than the one `refused`."""
        # By version, since a renewal may extend the same token.
        oldest = refused.version + 1 if refused else 1
        with self._lock:
            if not self._is_usable(self._tokens, oldest):
                # Each waiting thread would otherwise ask in its turn, and sit through the same waits.
                if self._failure:
                    raise self._failure
                try:
                    self._tokens = self._fetch(oldest)
                except StepError as error:
                    self._failure = error
                    raise
            return self._tokens

    def renew(self) -> None:
        """Ask the provider even if there is a valid token, which proves that the credentials still work."""
        with self._lock:
            self._tokens = self._fetch(None)

    def _is_usable(self, tokens: Tokens, oldest: int | None) -> bool:
        is_wanted = (
            oldest is not None and tokens.version >= oldest and tokens.settings == self.settings.digest
        )
        return is_wanted and bool(tokens.access_token) and time.time() < (tokens.renew_at or 0)

    def _fetch(self, oldest: int | None) -> Tokens:
        name, store = self.connection.name, self.monitor.secret_store
        if not (self.settings.client_secret or self.settings.refresh_token):
            message = f"Connection {name} needs a client_secret or a refresh_token. Enter one."
            raise StepError("bad_credentials", message)
        if not store:
            raise StepError("bad_credentials", f"Connection {name} has nowhere to keep its tokens here.")
        backoff = Backoff(self.monitor)
        while True:
            turn, answers, renewed = uuid4().hex, [], None
            stored = self._wait_for_turn(store, turn)
            try:
                self._note(stored)
                if self._is_usable(stored, oldest):
                    return stored
                started = time.time()
                if answers := self._ask(store, turn, stored):
                    renewed = self._read(answers[-1], stored, started)
            finally:
                store.end_turn(name, self.settings.grant, turn, renewed)
                self.monitor.grace_until = 0
            if renewed and renewed.access_token:
                self.monitor.log(f"Obtained an access token for connection {name}.")
                return renewed
            if answers:
                self._wait_or_fail(answers, backoff)

    def _wait_for_turn(self, store: SecretStore, turn: str) -> Tokens:
        name, started = self.connection.name, time.monotonic()
        monitor, is_logged = self.monitor, False
        while not (stored := store.take_turn(name, self.settings.grant, turn)):
            if (waited := time.monotonic() - started) > QUIET_SECONDS and not is_logged:
                monitor.log(f"Waiting for another step to renew the token of connection {name}.")
                is_logged = True
            is_stopped = monitor.stopped.wait(min(0.05 + waited / 5, 1))
            # A preview's time limit would otherwise blame the service.
            if waited > MAX_QUEUE_SECONDS or (is_stopped and monitor.has_time_limit):
                message = f"Another step is renewing the token of connection {name}. Try again in a minute."
                raise StepError("token_busy", message, transient=True)
            monitor.check()
        return stored

    def _ask(self, store: SecretStore, turn: str, stored: Tokens) -> list[TokenAnswer]:
        """Return the answer to each way of asking that was tried, or none if the turn ran out."""
        settings, answers = self.settings, []
        try:
            url = httpx.URL(settings.token_url)
        except (httpx.InvalidURL, UnicodeError):
            raise StepError("bad_url", f"{self._subject} cannot be read. Check it.") from None
        for call in make_calls(settings, url, stored.refresh_token or settings.refresh_token):
            self.monitor.check()
            # This extends the turn, and shows whether another took it while this process was frozen.
            if store.take_turn(self.connection.name, settings.grant, turn) != stored:
                return []
            self.monitor.grace_until = time.monotonic() + TURN_SECONDS * bool(settings.refresh_token)
            if basic := call.headers.get("Authorization"):
                self.connection.note_secret(basic.removeprefix("Basic "))
            answers.append(TokenAnswer.parse(self._send(call)))
            if not answers[-1].may_refuse_client:
                break
        return answers

    def _send(self, call: Call) -> httpx.Response:
        # Stop waits for this answer, since it may hold the only refresh token that still works.
        monitor = Monitor() if self.settings.refresh_token else self.monitor
        access, authority = self.connection.access, self.connection.options.get("ca_certificate")
        try:
            try:
                return send_once(call, access, monitor, authority)
            except StepError as error:
                # A private service may use a public provider. Nothing has been sent yet.
                if error.code == "bad_certificate" and authority and call.url.host != self.connection.host:
                    return send_once(call, access, monitor)
                raise
        except StepError as error:
            transient = error.transient or error.code in ("http_timeout", "http_failed")
            message = f"{self._subject} gave no token. {error.message}"
            raise StepError(error.code, message, transient=transient) from None

    def _read(self, answer: TokenAnswer, stored: Tokens, started: float) -> Tokens | None:
        access = answer.get_token("access_token")
        rotated = answer.get_token("refresh_token") if self.settings.refresh_token else ""
        if not (access or rotated):
            return None
        tokens = replace(
            stored,
            version=stored.version + 1,
            refresh_token=rotated or stored.refresh_token,
            access_token=access,
            renew_at=started + answer.usable_seconds,
            settings=self.settings.digest,
        )
        self._note(tokens)
        return tokens

    def _note(self, tokens: Tokens) -> None:
        self.connection.note_secret(tokens.access_token)
        self.connection.note_secret(tokens.refresh_token)

    def _wait_or_fail(self, answers: list[TokenAnswer], backoff: Backoff) -> None:
        last = answers[-1]
        status = last.response.status_code
        event = f"{self._subject} answered {status} {last.response.reason_phrase}".strip()
        if status in BUSY_STATUSES:
            if backoff.wait(last.response, event):
                return
            raise StepError("rate_limited", f"{event} {TOO_LONG}.", transient=True)
        reasons = "; ".join(dict.fromkeys(answer.reason for answer in answers if answer.reason))
        said = scrub(reasons, [self.connection])[:MAX_REASON_LENGTH]
        code = "token_refused"
        if last.is_dead_token and self.settings.refresh_token:
            code = "refresh_token_refused"
            message = (
                f"The refresh token of connection {self.connection.name} has expired, was revoked, or was "
                "spent elsewhere. Authorize again at the provider, and enter the new refresh_token"
            )
        elif status >= 500:
            message = f"{event}. Run again later"
        elif last.response.is_redirect:
            message = f"{event}. Give the URL that it redirects to as token_url"
        else:
            parts = "client_id, client_secret, " + "refresh_token, " * bool(self.settings.refresh_token)
            message = f"{event} with no access token. Check token_url, {parts}scope and token_parameters"
        ending = f". The provider says{cite(said)}" if said else "."
        raise StepError(code, message + ending, transient=status >= 500)
