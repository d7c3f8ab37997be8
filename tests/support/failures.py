"""Ways to fail a step at a chosen point."""

from contextlib import contextmanager
from itertools import count

import pytest

from apps.engine.connectors import connect_database
from apps.engine.errors import CommitInDoubt, Stopped
from apps.engine.monitor import Monitor


class StoppingMonitor(Monitor):
    def __init__(self, checks):
        super().__init__()
        self.checks = count(checks, -1)

    def check(self):
        if next(self.checks) <= 0:
            raise Stopped


@contextmanager
def losing_the_answer(target, *, committed):
    system = type(connect_database(target.endpoint))
    commit = system.commit

    def uncertain_commit(database):
        if committed:
            commit(database)
        raise CommitInDoubt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CommitInDoubt):
        patch.setattr(system, "commit", uncertain_commit)
        yield
