import pytest
from click.testing import CliRunner

from apps.ops.cli import main


@pytest.fixture
def command():
    """Run `towpath` in this process, and return what it printed."""

    def run(line, *, expect=0, **options):
        result = CliRunner().invoke(main, line, catch_exceptions=False, **options)
        assert result.exit_code == expect, result.output
        return result.output

    return run
