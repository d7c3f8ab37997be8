import pytest

from apps.engine.formats.read import delimited


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a file of a few thousand rows span many batches."""
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 4_000)
