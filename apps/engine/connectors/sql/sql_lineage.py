"""The tables that SQL reads, for a table's page. It is no parser: a guess counts only if the table exists."""

from contextlib import suppress

from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.sql.statements import scan
from apps.engine.errors import StepError
from apps.engine.job import Table

MAX_NAMES = 30  # Each costs a few queries.
# After one of these, a comma no longer leads to a table.
CLAUSES = {";", "SELECT", "WHERE", "GROUP", "ORDER", "WINDOW", "LIMIT", "SET", "RETURNING"}


def find_read_tables(database: SqlSource, sql: str) -> list[Table]:
    """It raises nothing of its own: running the SQL will say what is wrong."""
    tables = []
    with suppress(StepError):
        for name in list_names(sql, database.system)[:MAX_NAMES]:
            with suppress(StepError):
                if database.has_table(database.locate(name)):
                    tables.append(database.identify(name))
    return tables


def list_names(sql: str, system: str) -> list[str]:
    """What stands where a table would: after FROM, JOIN or USING, and after the commas between those."""
    names: list[str] = []
    in_list = [False]  # for each bracket that is open
    previous, is_expected, is_in_name = "", False, False
    for token in scan(sql, system):
        text, word = token[0], token[0].upper()
        is_part = word not in CLAUSES and (token.lastgroup == "word" or text[0] in '"`[')
        part = f'"{text[1:-1]}"' if text[0] in "`[" else text
        if is_in_name and (text == "." or (is_part and previous == ".")):
            names[-1] += part
        elif is_expected and word in ("ONLY", "("):
            in_list += [True] * (word == "(")
        else:
            is_in_name = is_expected and is_part
            names += [part] * is_in_name
            if word == "(":
                in_list.append(False)
            elif word == ")":
                in_list = in_list[:-1] or [False]
            opens = word in ("FROM", "JOIN", "USING") and previous not in ("DELETE", "DISTINCT")
            in_list[-1] = opens or (in_list[-1] and word not in CLAUSES)
            is_expected = opens or (word == "," and in_list[-1])
        previous = word
    return list(dict.fromkeys(names))
