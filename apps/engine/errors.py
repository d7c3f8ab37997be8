"""The ways in which a step ends other than by succeeding."""

import re

DBT_BUILD_FAILED = "dbt_build_failed"
DBT_TEST_FAILED = "dbt_test_failed"
DBT_SOURCE_STALE = "dbt_source_stale"
ASSERTION_FAILED = "assertion_failed"
# These errors name a model, test or assertion. All that might quote a row is inside `cite`.
NAMING_CODES = (DBT_BUILD_FAILED, DBT_TEST_FAILED, DBT_SOURCE_STALE, ASSERTION_FAILED)


def cite(text: str) -> str:
    """Return another program's message, to end a sentence with. Unlike Towpath's own, it may quote a row."""
    return f": “{text}”" if text else ""


def remove_citations(message: str) -> str:
    """Return what is safe to send to an alert's channel."""
    return re.sub(r"(?s): “(.*”|.*)", "", message)


class StepError(Exception):
    """A failure that a user can understand. The message names the cause and what to try.

    It is shown to anyone who may view the run, so it never quotes a row's values, except through `cite`.
    """

    def __init__(self, code: str, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        # True where the same step could succeed later with nothing fixed, such as a dropped connection.
        self.transient = transient


class FileAwaited(StepError):
    """A file has not arrived whole, and nothing was written. Past the step's deadline it is a failure."""

    def __init__(self, code: str, message: str, what: str, *, is_under_way: bool = False) -> None:
        super().__init__(code, message, transient=is_under_way)
        self.what = what  # completes "Waiting for"
        self.is_under_way = is_under_way


class SourceMoved(StepError):
    """A table was emptied or rewritten after the snapshot was taken. A new snapshot will do."""

    def __init__(self, table: object) -> None:
        message = f"{table} was altered or emptied at the source while it was being read."
        super().__init__("source_changed", message, transient=True)


class Stopped(Exception):
    """The step was told to stop, and has rolled back."""


class CommitInDoubt(Exception):
    """The target may or may not have committed. Only settling the claim in its ledger can tell."""
