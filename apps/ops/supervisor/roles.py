"""What each supervised process runs.

The imports are late, so that a command loads only what it needs. The supervisor makes them before it
forks, so that the processes share that memory.
"""

import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from apps.ops.startup import importing

Ready = Callable[[], object]
TASKS = {"work": "look_for_work", "settle": "settle_claims", "export": "write_exports"}
# After its grace period, a worker needs this long to roll back and hand back what is still running.
HAND_BACK_SECONDS = 4.0
# The recovery worker answers requests in threads, which outlast their tasks.
MIN_RECOVERY_IDLE_SECONDS = 60.0


@dataclass(frozen=True)
class Role:
    title: str
    process_name: str
    run: Callable[[Ready], None]
    extra_grace_seconds: float = 0
    agent: str = ""  # whose nodes it runs
    concurrency: int = 0


def web(listener: socket.socket, *, processes: int) -> list[Role]:
    # Django would leave the pages to each process's first request.
    _preload("config.urls", "apps.ops.supervisor.web")
    return [Role("web server", "towpath-web", partial(_serve, listener, processes))]


def workers(*, agent: str, concurrency: int, spares: int, has_scheduler: bool = False) -> list[Role]:
    _preload_workers()
    serve = partial(_work, has_scheduler=has_scheduler)
    work = partial(serve, f"work.{agent}", concurrency, spares)
    # Recovery has processes of its own, so that Stop works while all the others are busy loading.
    roles = [
        Role("worker", "towpath-worker", work, HAND_BACK_SECONDS, agent, concurrency),
        Role("recovery worker", "towpath-recover", partial(serve, f"settle.{agent}", 2, 0)),
    ]
    # Exports wait for no load, and delay no recovery. Other agents may lack the portal's storage.
    exports = Role("export worker", "towpath-export", partial(serve, "export.default", 1, 0))
    return [*roles, exports] if agent == "default" else roles


def scheduler() -> list[Role]:
    from apps.core import periodic

    _preload("celery.apps.beat", "apps.execution.scheduler")
    with importing():
        periodic.load_tasks()
    return [Role("scheduler", "towpath-beat", tick)]


def _serve(listener: socket.socket, processes: int, ready: Ready) -> None:
    from apps.ops.supervisor.web import WebServer

    WebServer(listener=listener.detach(), processes=processes, on_ready=ready).run()


def _work(queue: str, concurrency: int, spares: int, ready: Ready, *, has_scheduler: bool) -> None:
    from celery import signals
    from celery.exceptions import SecurityWarning
    from django.conf import settings

    from apps.core import broker
    from apps.execution.worker import shutdown, slots
    from apps.ops.supervisor.pool import Autoscaler, Pool
    from apps.ops.supervisor.spares import Spares
    from config.celery import app

    kind, _, agent = queue.partition(".")

    def on_start(**kwargs: object) -> None:
        # Wake-ups sent before this worker existed may have been lost. A scheduler sends them again.
        if not has_scheduler:
            broker.send(TASKS[kind], queue, agent, concurrency if kind == "work" else 1)
        ready()

    slots.configure(concurrency=concurrency, spares=spares)
    shutdown.share()
    # This warning about running as root recommends an option that `towpath` does not have.
    warnings.simplefilter("ignore", SecurityWarning)
    signals.worker_ready.connect(on_start, weak=False)
    signals.worker_shutting_down.connect(lambda **kwargs: shutdown.announce(), weak=False)
    if spares:
        Pool.start_spare = Spares(agent, limit=spares).start_if_needed
    idle_seconds = max(settings.TOWPATH_IDLE_SECONDS, MIN_RECOVERY_IDLE_SECONDS if kind == "settle" else 0)
    app.conf.worker_autoscaler = partial(Autoscaler, keepalive=idle_seconds)
    worker = app.Worker(
        hostname=f"{queue}.{os.getpid()}@{socket.gethostname()}",
        # The guard has a queue of its own, since alerts are sent only when the recovery queue is empty.
        queues=[queue, f"guard.{agent}"] if kind == "settle" else [queue],
        pool=Pool,
        autoscale=(concurrency, 0),
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    sys.exit(worker.exitcode)


def _preload(*modules: str) -> None:
    """Import the modules, and those that Celery and Django would import on first use."""
    with importing():
        from config.celery import app

        late = ("celery.backends.base", "celery.events.dispatcher", "django.db.models.sql.compiler")
        transport = "apps.core.embedded_broker" if app.conf.broker_transport else "kombu.transport.redis"
        for module in (*late, transport, "celery.app.amqp", *modules):
            import_module(module)
        app.finalize()


def _preload_workers() -> None:
    """Import all that most nodes need, so that a process that has just been forked starts one at once."""
    with importing():
        from apps.engine.connectors.sql.sql_lineage import load_parser
        from apps.engine.definition.kinds import load_step_kinds

        _preload(
            "celery.apps.worker",
            "celery.worker.consumer",
            "celery.worker.strategy",
            "celery.app.control",
            "apps.ops.supervisor.pool",
            "apps.ops.supervisor.spares",
            *(f"apps.{app}.tasks" for app in ("execution", "alerts", "cdc", "ops")),
            *(kind.module for kind in load_step_kinds().values()),
        )
        load_parser()
        with suppress(OSError):  # Each pool process makes a like call, and the first builds a parser for C.
            import_module("billiard.util").get_pdeathsig()


def tick(ready: Ready) -> None:
    from celery import signals

    from config.celery import app

    schedulers = []

    def on_start(sender: Any, **kwargs: object) -> None:
        schedulers.append(sender.scheduler)
        ready()

    signals.beat_init.connect(on_start, weak=False)
    app.Beat(quiet=True).run()
    # After Ctrl-C the supervisor sends a signal of its own.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for scheduler in schedulers:
        scheduler.sign_off()
