"""What a supervised process runs. Each role imports only what it needs, so that it starts quickly."""

import gc
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from apps.ops.startup import set_up_django

Ready = Callable[[], object]
TASKS = {"work": "look_for_work", "settle": "settle_claims", "export": "write_exports"}


def serve(ready: Ready, listener: str, processes: str) -> None:
    from apps.ops.supervisor.web import WebServer

    WebServer(listener=int(listener), processes=int(processes), on_ready=ready).run()


def work(ready: Ready, queue: str, concurrency: str, spares: str = "0") -> None:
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
        broker.send(TASKS[kind], queue, agent, int(concurrency) if kind == "work" else 1)
        ready()

    slots.configure(concurrency=int(concurrency), spares=int(spares))
    _preload(with_steps=not queue.startswith("export."))
    # This warning about running as root recommends an option that `towpath` does not have.
    warnings.simplefilter("ignore", SecurityWarning)
    signals.worker_ready.connect(on_start, weak=False)
    signals.worker_shutting_down.connect(lambda **kwargs: shutdown.announce(), weak=False)
    if int(spares):
        Pool.start_spare = Spares(agent, limit=int(spares)).start_if_needed
    worker = app.Worker(
        hostname=f"{queue}.{os.getpid()}@{socket.gethostname()}",
        # The guard has a queue of its own, since alerts are sent only when the recovery queue is empty.
        queues=[queue, f"guard.{agent}"] if kind == "settle" else [queue],
        pool=Pool,
        concurrency=int(concurrency),
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    sys.exit(worker.exitcode)


def _preload(*, with_steps: bool) -> None:
    """Import before the pool forks, so that its processes share the memory and start a node at once."""
    from apps.engine.definition.kinds import load_step_kinds

    import_module("apps.execution.tasks")
    import_module("apps.alerts.tasks")
    import_module("apps.cdc.tasks")
    import_module("apps.ops.tasks")
    if with_steps:
        for kind in load_step_kinds().values():
            import_module(kind.module)
        import_module("apps.engine.connectors.sql.sql_lineage").load_parser()
    # The garbage collector would otherwise write to every shared page, and so copy it.
    gc.freeze()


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


ROLES: dict[str, Callable[..., None]] = {"serve": serve, "work": work, "tick": tick}


def _die_with_parent(supervisor: socket.socket) -> None:
    try:
        supervisor.recv(1)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def main(descriptor: str, role: str, *arguments: str) -> None:
    # Ctrl-C reaches us as well as the supervisor, and should not print a traceback while we start.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    supervisor = socket.socket(fileno=int(descriptor))
    supervisor.set_inheritable(False)
    threading.Thread(target=_die_with_parent, args=(supervisor,), daemon=True).start()
    # Celery's checks would import every page, which workers and schedulers never show.
    os.environ["CELERY_SKIP_CHECKS"] = "1"
    set_up_django()
    ROLES[role](lambda: supervisor.send(b"."), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
