import pytest

from apps.execution import errands, hints


@pytest.fixture
def answered(monkeypatch):
    """Errands are answered in this process, as soon as they are sent."""
    monkeypatch.setattr(hints, "hint_errand", errands.run_errands)
