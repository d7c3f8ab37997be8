"""gunicorn, serving the site on a socket that the supervisor has opened."""

import gc
from collections.abc import Callable
from importlib import import_module

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from gunicorn.app.base import BaseApplication

from apps.core.waiting_threads import MAX_WAITING_THREADS


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(self, *, listener: int, processes: int, on_ready: Callable[[], object]) -> None:
        self._options = {
            "bind": f"fd://{listener}",
            "workers": processes,
            "worker_class": "gthread",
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
        # Django would leave this to each process's first request.
        import_module(settings.ROOT_URLCONF)
        handler = WSGIHandler()
        # Otherwise every few large pages would pause while the collector walks all that was imported.
        gc.freeze()
        gc.set_threshold(100_000)  # By default it also walks a large page's rows several times.
        return handler
