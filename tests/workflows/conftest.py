from tests.wizard.conftest import answered  # noqa: F401
