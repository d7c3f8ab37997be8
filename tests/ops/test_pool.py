import subprocess
import sys

# In a process of its own, since it forks. The system reports a death a moment before it can be waited for.
RECONNECT = """
from celery import Celery
from kombu.asynchronous import Hub
from apps.ops.supervisor.pool import Pool

pool, hub = Pool(1, threads=False, app=Celery(), initargs=(Celery(), "test")), Hub()
pool.start()
try:
    pool.register_with_event_loop(hub)
    [process] = pool._pool._pool
    pool._pool._event_process_exit(hub, process)
    hub.reset()
    pool.register_with_event_loop(hub)
    print(process._sentinel_poll in hub.readers)
finally:
    pool.terminate()
"""


def test_a_worker_outlives_a_process_that_dies_as_the_broker_comes_back():
    done = subprocess.run([sys.executable, "-c", RECONNECT], capture_output=True, text=True, timeout=120)

    assert done.stdout == "True\n", done.stderr
