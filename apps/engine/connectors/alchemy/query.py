"""A tenant's query, sent as it was written or as a subquery."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import bind, scan, split
from apps.engine.errors import StepError

# SQL Server needs no semicolon between statements.
WRITING = {
    *("INSERT", "UPDATE", "DELETE", "MERGE", "INTO"),
    *("CREATE", "ALTER", "DROP", "EXEC", "EXECUTE", "COMMIT"),
}
_LIKE_A_PARAMETER = re.compile(r"(?<![:\w\\]):(?=\w+(?![:\w]))")


class Joined(sa.Executable, sa.ClauseElement):
    """One piece of SQL after another."""

    inherit_cache = False

    def __init__(self, *parts: Any) -> None:
        self.parts = parts


@compiles(Joined)
def _compile(joined: Joined, compiler: Any, **options: Any) -> str:
    return "".join(compiler.process(part, **options) for part in joined.parts)


@dataclass(frozen=True)
class Query:
    text: str
    lexer: SqlDialect
    words: Sequence[str]  # in upper case, without those inside brackets
    parameters: Mapping[str, Any]

    @classmethod
    def parse(cls, sql: str, lexer: SqlDialect, parameters: Mapping[str, Any]) -> "Query":
        statements = split(sql, lexer)
        words = {token[0].upper() for token in scan(sql, lexer) if token.lastgroup == "word"}
        if len(statements) != 1 or not statements[0].only_reads or words & WRITING:
            raise StepError("bad_query", "`query` must be one SELECT statement, which changes nothing.")
        return cls(statements[0].text, lexer, statements[0].words, parameters)

    def render_whole(self) -> Any:
        return self._bind(self.text)

    def render_with(self, render: Callable[[Any], str]) -> str:
        """Return the text, with its parameters' values written into it."""
        return bind(self.text, self.lexer, self.parameters, lambda name: render(self.parameters[name]))

    def nest_in(self, outer: Any, ending: str = "") -> Any:
        """Make the query the table of a SELECT. Its WITH clause stays in front, as SQL Server needs."""
        start = self._find_select() if self.words[:1] == ("WITH",) else 0
        inner = self._bind(f"({self.text[start:]}{ending}) towpath_source")
        return Joined(self._bind(self.text[:start]), outer.select_from(inner))

    def _find_select(self) -> int:
        depth = 0
        for token in scan(self.text, self.lexer):
            depth += (token[0] == "(") - (token[0] == ")")
            if not depth and token[0].upper() == "SELECT":
                return token.start()
        return 0

    def _bind(self, sql: str) -> Any:
        used = {}

        def mark(name: str) -> str:
            used[name] = self.parameters[name]
            return f"\0{name} "

        # SQLAlchemy would also find parameters inside quoted text.
        text = _LIKE_A_PARAMETER.sub(r"\\:", bind(sql, self.lexer, self.parameters, mark))
        return sa.text(text.replace("\0", ":")).bindparams(**used)
