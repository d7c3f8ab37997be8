from types import SimpleNamespace

import pytest

from apps.portal.api import throttles
from tests.agents.caller import Caller


@pytest.fixture
def depot(acme, warehouse, unhurried):
    """A process of the remote agent `depot`, which is open to acme."""
    return Caller("depot", acme)


@pytest.fixture(autouse=True)
def no_earlier_calls():
    throttles.meter.__init__()


@pytest.fixture
def frozen_meter(monkeypatch):
    """Calls are counted in one minute, which has 15 seconds left."""
    monkeypatch.setattr(throttles, "time", SimpleNamespace(time=lambda: 6045))
