"""gunicorn, serving the site on a socket that the supervisor has opened."""

import gc
import sys
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from gunicorn.app.base import BaseApplication
from gunicorn.workers.gthread import ThreadWorker

from apps.core.waiting_threads import MAX_WAITING_THREADS

PROBES = ("/healthz", "/metrics")


class Worker(ThreadWorker):  # type: ignore[misc]
    """Ends once it is idle after serving pages. gunicorn forks another, which has no memory of its own."""

    _used_at: float | None = None

    def note_request(self, request: Any) -> None:
        if request.path not in PROBES:
            self._used_at = time.monotonic()

    def notify(self) -> None:
        super().notify()
        is_idle = self._used_at and time.monotonic() - self._used_at > settings.TOWPATH_IDLE_SECONDS
        if is_idle and not self.nr_conns:
            # Clearing `alive` would let it accept one more request, and cut that off after 30 seconds.
            sys.exit(0)


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(self, *, listener: int, processes: int, on_ready: Callable[[], object]) -> None:
        self._options = {
            "bind": f"fd://{listener}",
            "workers": processes,
            "worker_class": Worker,
            "pre_request": Worker.note_request,
            "threads": 4 + MAX_WAITING_THREADS,
            "preload_app": True,
            "forwarded_allow_ips": "",  # By default gunicorn trusts forwarded headers from loopback.
            "loglevel": "warning",
            "control_socket_disable": True,
            "when_ready": lambda server: on_ready(),
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> WSGIHandler:
        handler = WSGIHandler()
        # Otherwise every few large pages would pause while the collector walks all that was imported.
        gc.freeze()
        # By default it also walks a large page's rows several times. At 100,000, a pause takes up to 90 ms.
        gc.set_threshold(15_000)
        return handler
