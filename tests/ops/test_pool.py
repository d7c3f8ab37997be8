import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from gunicorn.config import Config

from apps.ops.supervisor.web import Worker

# In a process of its own, since it forks. The system reports a death a moment before it can be waited for.
MISHAPS = """
import os, select
from unittest.mock import patch
from celery import Celery
from kombu.asynchronous import Hub
from apps.ops.supervisor.pool import Pool

pool, hub = Pool(1, threads=False, app=Celery(), initargs=(Celery(), "test")), Hub()
pool.start()
try:
    pool.register_with_event_loop(hub)
    [process] = pool._pool._pool
    os.kill(process.pid, 9)
    select.select([process.sentinel], [], [])
    with patch("os.waitpid", lambda pid, flags, wait=os.waitpid: (0, 0) if flags else wait(pid, flags)):
        pool._pool._event_process_exit(hub, process)
    [successor] = pool._pool._pool
    pool._pool._event_process_exit(hub, successor)
    hub.reset()
    pool.register_with_event_loop(hub)
    print(successor is not process, successor._sentinel_poll in hub.readers)

    pool.grow(1)
    with patch("os.fork", side_effect=BlockingIOError):
        pool.maintain_pool()
    pool.maintain_pool()
    print(*(process.is_alive() for process in pool._pool._pool))
finally:
    pool.terminate()
"""


def test_a_pool_replaces_a_process_at_once_and_outlives_a_reconnection_and_a_failed_fork():
    done = subprocess.run([sys.executable, "-c", MISHAPS], capture_output=True, text=True, timeout=120)

    assert done.stdout == "True True\nTrue True\n", done.stderr


def test_a_used_web_process_ends_between_connections_and_before_it_can_accept_another(settings):
    settings.TOWPATH_IDLE_SECONDS = -1
    worker = Worker(1, os.getpid(), [], None, 30, Config(), None)
    try:
        worker.note_request(SimpleNamespace(path="/healthz"))
        worker.notify()
        worker.note_request(SimpleNamespace(path="/sign-in/"))
        worker.nr_conns = 1
        worker.notify()

        worker.nr_conns = 0
        with pytest.raises(SystemExit, match=r"^0$"):
            worker.notify()
    finally:
        worker.tmp.close()
