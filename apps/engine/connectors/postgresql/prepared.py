"""Catalog queries that a reused session plans only once. Planning them costs far more than running them."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from psycopg.sql import Literal

from apps.engine.connectors.postgresql.connect import PostgreSQLConnection
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.sql.statements import scan

_numbers = itertools.count()


class Prepared(str):
    """A constant query whose :named parameters are text. It is passed to `query` like any other SQL."""

    @cached_property
    def _numbered(self) -> tuple[str, str, list[str]]:
        """The statement's name, its SQL with $1, $2 and so on, and the parameter for each number."""
        sql, position = "", 0
        names: list[str] = []
        for token in scan(self, POSTGRESQL):
            if token.lastgroup == "parameter":
                names.append(token[0][1:])
                sql, position = f"{sql}{self[position : token.start()]}${len(names)}", token.end()
        return f"towpath_{next(_numbers)}", sql + self[position:], names

    def prepare_call(self, connection: PostgreSQLConnection, parameters: Mapping[str, Any]) -> bytes:
        """Return the EXECUTE for these parameters. The driver would forget its own at each ROLLBACK."""
        name, sql, names = self._numbered
        if name not in connection.prepared_names:
            connection.execute(f"PREPARE {name} AS {sql}".encode())
            connection.prepared_names |= {name}
        values = ", ".join(Literal(parameters[one]).as_string(connection) for one in names)
        return (f"EXECUTE {name}({values})" if names else f"EXECUTE {name}").encode()
