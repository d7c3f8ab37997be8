"""The embedded broker: a kombu transport that keeps each queue as a folder of files.

kombu's own filesystem transport shows a message before it is written, so a reader can take an empty file.
"""

import math
import os
import time
import uuid
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any
from urllib.parse import quote

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

POLL_SECONDS = 0.02
# A worker that has had no message for a while looks less often, since each look wakes Celery's event loop.
QUIET_AFTER_SECONDS = 5
QUIET_POLL_SECONDS = 0.1


class Channel(virtual.Channel):
    def __init__(self, connection: Any, **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self._root = Path(connection.client.transport_options["folder"])
        # A listing is used up before the next is made, or draining a backlog would take quadratic time.
        self._listed: defaultdict[str, deque[Path]] = defaultdict(deque)

    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:
        folder = self._folder(queue)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.draft"
        try:
            draft.write_text(dumps(message), encoding="utf-8")
        except OSError:
            draft.unlink(missing_ok=True)  # A full disk still takes empty files, and each poll lists them.
            raise
        draft.rename(draft.with_suffix(".json"))

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        files = self._listed[queue]
        if not files:
            files.extend(self._list(queue))
        while files:
            file = files.popleft()
            try:
                content = file.read_bytes()
                file.unlink()  # Of several readers, only the one that removes the file gets the message.
                return loads(content)
            except (FileNotFoundError, ValueError):
                # Another reader won, or a power cut emptied the file. The scheduler resends it.
                continue
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._list(queue))

    def _purge(self, queue: str) -> int:
        files = self._list(queue)
        for file in files:
            file.unlink(missing_ok=True)
        return len(files)

    def _folder(self, queue: str) -> Path:
        return self._root / f"{quote(queue, safe='')}.queue"

    def _list(self, queue: str) -> list[Path]:
        folder = self._folder(queue)
        try:
            names = os.listdir(folder)  # noqa: PTH208 (this runs on every poll, and is the cheapest way)
        except FileNotFoundError:
            return []
        return [folder / name for name in sorted(names) if name.endswith(".json")]


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "folder"
    polling_interval = POLL_SECONDS
    # Without Celery's event loop, its pool processes share one lock, which an idle process holds. If that
    # process is killed, its replacement never gets a task.
    implements = virtual.Transport.implements.extend(asynchronous=True)
    _delivered_at = -math.inf

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        loop.call_later(POLL_SECONDS, self._poll, loop)

    def _poll(self, loop: Any) -> None:
        try:
            self._deliver_waiting()
        finally:
            is_quiet = time.monotonic() - self._delivered_at > QUIET_AFTER_SECONDS
            loop.call_later(QUIET_POLL_SECONDS if is_quiet else POLL_SECONDS, self._poll, loop)

    def _deliver_waiting(self) -> None:
        for channel in self.channels or ():
            # This ends when the queue is empty, or the worker holds as many messages as it may.
            with suppress(Empty):
                while True:
                    channel.drain_events()
                    self._delivered_at = time.monotonic()
