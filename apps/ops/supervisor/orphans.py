"""The processes that a supervised child leaves behind, such as gunicorn's and Celery's pools."""

import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress

from apps.engine.programs.reaper import GRACE_SECONDS, adopt_orphans, list_children

POLL_SECONDS = 0.02
# A step's program gets its own grace period, and its scratch folder is deleted after that.
TERMINATE_SECONDS = GRACE_SECONDS + 1.5


class Orphans:
    """On Linux, makes this process the parent of every descendant whose own parent has died."""

    def __init__(self) -> None:
        # After `exec towpath up`, or with `> >(tee log)`, a shell's other jobs are our children too.
        self._inherited = set(list_children())
        adopt_orphans()

    def reap(self, *, except_for: Collection[int] = ()) -> None:
        """Collect the orphans that have ended, which would otherwise stay as zombies."""
        with suppress(ChildProcessError):
            while sys.platform == "linux":
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in except_for:
                    return
                os.waitpid(ended.si_pid, 0)
                self._inherited.discard(ended.si_pid)

    def end_all(self) -> None:
        """Terminate every orphan and wait for it. Call this after the supervised children have ended."""
        deadline = time.monotonic() + TERMINATE_SECONDS
        while left := set(list_children()) - self._inherited:
            for pid in left:
                try:
                    os.kill(pid, signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
                except PermissionError:  # It runs as another user, as through sudo.
                    self._inherited.add(pid)
            time.sleep(POLL_SECONDS)
            self.reap()
