import pytest

from apps.execution.worker import queue, rpc


@pytest.fixture
def answered(monkeypatch):
    """Answer requests to workers in this process, as soon as they are sent."""
    monkeypatch.setattr(queue, "wake_for_request", rpc.answer_next_request)
