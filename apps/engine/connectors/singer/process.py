"""Runs a tap once, with its config, catalog and state in private files."""

import json
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from apps.engine.connectors.singer.tokens import RenewedTokens
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError, cite
from apps.engine.formats.read.spool import explain_spool_failure
from apps.engine.monitor import Monitor
from apps.engine.programs.catalog import Programs
from apps.engine.programs.environment import build_environment
from apps.engine.programs.process import make_scratch, run_process
from apps.engine.programs.tap_settings import list_secrets, make_config
from apps.engine.programs.transcript import Transcript, mask_lines

MAX_CAUSE_CHARACTERS = 500
# Of the tap as the reaper reports it, or of the reaper itself.
KILLED = (128 + signal.SIGKILL, -signal.SIGKILL)
INTERRUPTED = (128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP)
# On SIGTERM or SIGINT, singer-sdk logs this and exits with 0, however little of the stream it has sent.
SDK_INTERRUPTED = "Gracefully shutting down..."
WATCH_SECONDS = 0.25
_ERROR = re.compile(r"\b(CRITICAL|ERROR|FATAL)\b|^[\w.]*(Error|Exception)\b")
_ROUTINE = re.compile(r"\s|.{0,80}\b(INFO|DEBUG)\b")


class TapProcess:
    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        self.endpoint, self.monitor, self.name = endpoint, monitor, endpoint.database
        self.tap = (monitor.programs or Programs()).find_tap(self.name)
        self.config = make_config(self.tap, endpoint)
        self._secrets = set(list_secrets(self.tap, self.config))

    def mask(self, text: str) -> str:
        return mask_lines(self._secrets)(text)

    def run(
        self,
        options: Sequence[str],
        files: Mapping[str, str],
        take_output: Callable[[bytes], None],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Return once the tap has succeeded. `files` has the text of the file for each further option."""
        with ExitStack() as stack:
            tokens, config = None, self.config
            if self.tap.renews:
                tokens = stack.enter_context(RenewedTokens(self.tap, self.endpoint, self.monitor))
                config = config | tokens.values
                self._secrets.update(list_secrets(self.tap, tokens.values))

            scratch = stack.enter_context(make_scratch())
            paths = _write_files(scratch, {"--config": json.dumps(config), **files})
            # A token is spent even if the tap then fails, or is stopped.
            stack.callback(self._note_config, paths["--config"], config, tokens)
            watched_at = time.monotonic()

            def keep_going() -> None:
                nonlocal watched_at
                if tokens and time.monotonic() - watched_at > WATCH_SECONDS:
                    # The worker may be killed long before the tap ends.
                    self._note_config(paths["--config"], config, tokens)
                    tokens.keep()
                    watched_at = time.monotonic()
                tick()

            transcript = Transcript(self.monitor, self.mask)
            exit_code = run_process(
                [*self.tap.run, *(str(part) for pair in paths.items() for part in pair), *options],
                self.name,
                self.tap,
                scratch,
                build_environment(self.tap, None, scratch, None),
                transcript,
                take_output=take_output,
                tick=keep_going,
            )
        # A tap may answer Stop by printing its state and exiting with 0.
        self.monitor.check()
        if exit_code in INTERRUPTED or any(SDK_INTERRUPTED in line for line in transcript.logged):
            message = f"{self.name} was ended by a signal before it had finished, so nothing was loaded."
            raise StepError("tap_failed", message, transient=True)
        if exit_code:
            raise self._explain_exit(exit_code, list(transcript.logged))

    def _note_config(self, path: Path, given: Mapping[str, Any], tokens: RenewedTokens | None) -> None:
        with suppress(OSError, ValueError, TypeError):
            left = dict(json.loads(path.read_bytes()))
            if tokens:
                tokens.note(left)
                self._secrets.update(list_secrets(self.tap, left))
            elif changed := [key for key, value in given.items() if left.get(key, value) != value]:
                self.monitor.warn(
                    f"{self.name} wrote a new {', '.join(changed)} to its config file, which is not kept. "
                    "If the next run needs that, ask a site admin to list it in the tap's `renews`."
                )

    def _explain_exit(self, exit_code: int, lines: list[str]) -> StepError:
        if exit_code in KILLED:
            message = f"{self.name} was killed, perhaps for lack of memory, so nothing was loaded."
            return StepError("tap_failed", message, transient=True)
        causes = list(filter(_ERROR.search, lines)) or [one for one in lines if not _ROUTINE.match(one)]
        cause = self.mask(causes[-1])[:MAX_CAUSE_CHARACTERS] if causes else ""
        return StepError("tap_failed", f"{self.name} ended with exit code {exit_code}{cite(cause)}.")


def _write_files(scratch: str, texts: Mapping[str, str]) -> dict[str, Path]:
    paths = {option: Path(scratch, f"{option.lstrip('-')}.json") for option in texts}
    try:
        for option, path in paths.items():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="utf-8") as file:  # noqa: PTH123
                file.write(texts[option])
    except OSError as error:
        raise explain_spool_failure(error) from None
    return paths
