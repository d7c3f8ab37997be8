"""What each supervised process runs. The imports are late, so that a command loads only what it needs."""

import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

Ready = Callable[[], object]
TASKS = {"work": "look_for_work", "settle": "settle_claims", "export": "write_exports"}
# After its grace period, a worker needs this long to roll back and hand back what is still running.
HAND_BACK_SECONDS = 4.0


@dataclass(frozen=True)
class Role:
    title: str
    process_name: str
    run: Callable[[Ready], None]
    extra_grace_seconds: float = 0
    agent: str = ""  # whose nodes it runs
    concurrency: int = 0


def web(listener: socket.socket, *, processes: int) -> list[Role]:
    return [Role("web server", "towpath-web", partial(_serve, listener, processes))]


def workers(*, agent: str, concurrency: int, spares: int) -> list[Role]:
    _preload()
    work = partial(_work, f"work.{agent}", concurrency, spares)
    # Recovery has processes of its own, so that Stop works while all the others are busy loading.
    roles = [
        Role("worker", "towpath-worker", work, HAND_BACK_SECONDS, agent, concurrency),
        Role("recovery worker", "towpath-recover", partial(_work, f"settle.{agent}", 2, 0)),
    ]
    # Exports wait for no load, and delay no recovery. Other agents may lack the portal's storage.
    exports = Role("export worker", "towpath-export", partial(_work, "export.default", 1, 0))
    return [*roles, exports] if agent == "default" else roles


def scheduler() -> list[Role]:
    return [Role("scheduler", "towpath-beat", tick)]


def _serve(listener: socket.socket, processes: int, ready: Ready) -> None:
    from apps.ops.supervisor.web import WebServer

    WebServer(listener=listener.detach(), processes=processes, on_ready=ready).run()


def _work(queue: str, concurrency: int, spares: int, ready: Ready) -> None:
    from celery import signals
    from celery.exceptions import SecurityWarning

    from apps.core import broker
    from apps.execution.worker import shutdown, slots
    from apps.ops.supervisor.pool import Pool
    from apps.ops.supervisor.spares import Spares
    from config.celery import app

    kind, _, agent = queue.partition(".")

    def on_start(**kwargs: object) -> None:
        # Wake-ups sent before this worker existed may have been lost.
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
    worker = app.Worker(
        hostname=f"{queue}.{os.getpid()}@{socket.gethostname()}",
        # The guard has a queue of its own, since alerts are sent only when the recovery queue is empty.
        queues=[queue, f"guard.{agent}"] if kind == "settle" else [queue],
        pool=Pool,
        concurrency=concurrency,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    sys.exit(worker.exitcode)


def _preload() -> None:
    """Import before forking, so that the workers' processes share the memory and start a node at once."""
    from apps.engine.definition.kinds import load_step_kinds

    tasks = (f"apps.{app}.tasks" for app in ("execution", "alerts", "cdc", "ops"))
    steps = (kind.module for kind in load_step_kinds().values())
    for module in (
        "config.celery",
        "celery.apps.worker",
        "celery.concurrency.prefork",
        "celery.worker.consumer",
        *tasks,
        *steps,
    ):
        import_module(module)
    import_module("apps.engine.connectors.sql.sql_lineage").load_parser()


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
