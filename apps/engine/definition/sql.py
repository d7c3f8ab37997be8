"""The definition of a sql step."""

from pydantic import field_validator

from apps.engine.definition.base import LedgerWrite, Name, Names


class SqlSpec(LedgerWrite):
    """Run SQL in a database."""

    connection: Name
    """The database to run it in."""
    run: str
    """One or more statements, separated by semicolons. `:name` stands for the value of a parameter."""
    writes: Names = ()
    """The tables that it changes. They are locked while it runs."""
    transaction: bool = True
    """Set to false for SQL that cannot run in a transaction, such as VACUUM. It is then not rolled back."""

    @field_validator("run")
    @classmethod
    def check_not_blank(cls, run: str) -> str:
        if not run.strip("; \t\r\n"):
            raise ValueError("`run` is empty. Give it at least one SQL statement.")
        return run

    @property
    def transactional(self) -> bool:
        return self.transaction
