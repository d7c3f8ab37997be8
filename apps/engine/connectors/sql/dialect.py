"""The lexing rules of a system's SQL. Each connector declares its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SqlDialect:
    # A verbose regular expression for what differs from standard 'text' and "names". Its groups are
    # `comment`, `nesting` (the start of a block comment that can nest) and `special` (other quoted text).
    tokens: str = r"""
        (?P<comment> --[^\n]* | /\*.*?(?:\*/|\Z) ) | (?P<special> `[^`]*(?:`|\Z) | \[[^\]]*(?:\]|\Z) )
    """
    # Given the words of a CREATE statement so far, whether the last opens a body of statements. The
    # semicolons in a body do not end the CREATE.
    opens_body: Callable[[Sequence[str]], bool] = lambda words: words[-2:] == ["BEGIN", "ATOMIC"]
    nests_blocks: bool = False  # whether a body can hold BEGIN ... END, IF ... END IF and the like
    # Whether a quoted ISO date is read as the type that it meets. Oracle and SQL Server would read it by the
    # login's language.
    reads_iso_dates: bool = False
    # How to add a day, where `date + 1` is a number, so that 31 January and a day make 20240132 or 2025.
    add_day: str = ""
    sqlglot: str = ""  # sqlglot's name for the dialect
