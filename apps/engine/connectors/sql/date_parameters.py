"""Decides, for each date parameter in SQL, between a typed date and a quoted literal.

A literal is best where text may be meant, since most systems read one as the type of what it meets.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any

from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.errors import StepError

JOINING = {"|", "LIKE", "ILIKE"}
COMPARING = {"=", "<", ">", "!", "BETWEEN", "IN", "NOT", "WHEN"}
TEXT_FUNCTIONS = {
    *("CONCAT", "CONCAT_WS", "LENGTH", "LOWER", "UPPER", "MD5", "LEFT", "RIGHT", "SUBSTR", "SUBSTRING"),
    *("TRIM", "LTRIM", "RTRIM", "LPAD", "RPAD", "REPLACE", "REPLACEALL", "TRANSLATE", "REGEXP_REPLACE"),
    *("SPLIT_PART", "SPLITBYCHAR", "POSITION", "STRPOS", "INSTR", "CONTAINS", "STARTS_WITH", "STARTSWITH"),
    *("ENDS_WITH", "TO_DATE", "TO_TIMESTAMP", "TO_TIMESTAMP_TZ", "STRPTIME", "STR_TO_DATE"),
    *("PARSEDATETIME", "PARSEDATETIMEBESTEFFORT"),
}
CHOOSING = {"COALESCE", "IFNULL", "NULLIF"}


def place_dates(
    tokens: Sequence[str], dialect: SqlDialect, parameters: Mapping[str, Any]
) -> Iterator[tuple[int, bool]]:
    """Yield the index of each date or timestamp parameter, and whether it should be a literal."""
    # With room at both ends, for looking at a token's neighbours.
    words = [*(token if token.startswith(":") else token.upper() for token in tokens), "", ""]
    openers = [""]  # the word before each bracket that is open
    for place, word in enumerate(words):
        if word == "(":
            openers.append("" if words[place + 1] == "SELECT" else words[place - 1])
        elif word == ")":
            openers = openers[:-1] or [""]
        elif word.startswith(":") and isinstance(parameters.get(word[1:]), date):
            near = [words[place + step] for step in (-2, -1, 1, 2)]
            _check_sum(word, near[2], near[3], dialect, parameters)
            if near[1] == "+":
                _check_sum(word, "+", near[0], dialect, parameters)
            yield place, _is_literal(near, openers[-1], dialect, parameters)


def _check_sum(name: str, sign: str, amount: str, dialect: SqlDialect, parameters: Mapping[str, Any]) -> None:
    is_number = amount.lstrip("0").isdigit() or (
        amount[:1] == ":" and type(parameters.get(amount[1:])) is int
    )
    if sign in ("+", "-") and is_number and dialect.add_day:
        advice = dialect.add_day.format(name=name, sign=sign)
        message = (
            f"In this database, {name} {sign} {amount} gives a number, not a date. Write it as in {advice}."
        )
        raise StepError("bad_sql", message)


def _is_literal(near: Sequence[str], opener: str, dialect: SqlDialect, parameters: Mapping[str, Any]) -> bool:
    earlier, before, after, later = near
    if {before, after} & {"+", "-"}:
        # SQL Server joins text with a plus.
        joined = [other for sign, other in ((before, earlier), (after, later)) if sign == "+"]
        return not dialect.reads_iso_dates and any(other == "N" or other.startswith("'") for other in joined)
    if {before, after} & JOINING or opener in TEXT_FUNCTIONS:
        return True
    if not dialect.reads_iso_dates:
        return False
    if opener in CHOOSING:
        # In coalesce(:since, :run_date), nothing else would give the result a type.
        return not (earlier.startswith(":") and not isinstance(parameters.get(earlier[1:]), str))
    is_compared = {before, after} & COMPARING or before == "AND" or (earlier, before) == ("DISTINCT", "FROM")
    return bool(is_compared) or opener == "IN"
