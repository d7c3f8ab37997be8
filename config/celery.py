"""The Celery app. A message only says "look for work", so it may be lost or repeated and has no result."""

import logging
import os
from typing import Any

from celery import Celery, Task, signals
from django.conf import settings

from apps.core.temp_folders import claim_scratch_folder

# Celery would let these, left in the shell by another project, send our messages to that project's broker.
for _name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE"):
    os.environ.pop(f"CELERY_{_name}", None)


class OutageTolerantTask(Task):  # type: ignore[type-arg]
    """A task that ends quietly while the portal's database is down. The scheduler resends its wake-up."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from django.db import close_old_connections

        from apps.core.db import outages

        try:
            close_old_connections()
            self.run(*args, **kwargs)
        except outages.ERRORS as error:
            outages.note(error)


# Celery's fix-up for Django would set Django up again in each worker, import every page to check it, connect
# to the database anew for each task, and let files in the current folder stand in for our libraries.
app = Celery("towpath", task_cls=OutageTolerantTask, fixups=[])
app.set_default()

app.conf.update(
    task_ignore_result=True,
    # With a late acknowledgement, Redis delivers again any task that outlasts its visibility timeout.
    task_acks_late=False,
    worker_prefetch_multiplier=1,
    # After a lost connection it would limit a worker to the processes that it has then, which may be none.
    worker_enable_prefetch_count_reduction=False,
    worker_enable_remote_control=False,
    worker_disable_rate_limits=True,
    # The default of four seconds kills healthy children on a busy machine.
    worker_proc_alive_timeout=60,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    # It would cancel only tasks with a late acknowledgement. Left unset, it warns at each lost connection.
    worker_cancel_long_running_tasks_on_connection_loss=True,
    beat_scheduler="apps.execution.scheduler:Scheduler",
)

if settings.TOWPATH_REDIS_URL:
    app.conf.update(
        **settings.TOWPATH_REDIS_OPTIONS,
        broker_transport_options={
            "socket_connect_timeout": 2,
            "socket_timeout": 10,
            # With it, a message that is taken while Redis is down stays unacknowledged for ever, and a worker
            # whose prefetch limit those fill never asks for another. It only keeps wake-ups from being lost.
            "ack_emulation": False,
        },
    )
else:
    app.conf.update(
        broker_url="embedded",  # only a name for the logs
        broker_transport="apps.core.embedded_broker:Transport",
        broker_transport_options={"folder": str(settings.TOWPATH_PRIVATE / "broker")},
    )

# A pool process that is killed is replaced at once, and the new one removes its temporary files.
signals.worker_process_init.connect(claim_scratch_folder)


@signals.setup_logging.connect
def keep_django_logging(**kwargs: Any) -> None:
    """Celery leaves logging alone when this signal has a receiver."""


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the error for a killed process's task. The kill is logged elsewhere, and wake-ups are resent."""
    return not record.getMessage().startswith("Task handler raised error: WorkerLostError")


logging.getLogger("celery.worker.request").addFilter(is_worth_logging)
