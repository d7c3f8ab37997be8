"""Writes the condition for the rows that have certain keys, in a form that the key's index can serve."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import SqlSource

FIND_EQUALITY = """
    SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace)
    FROM pg_operator JOIN pg_type t ON t.oid = oprleft
    WHERE oprname = '=' AND oprleft = to_regtype(:type) AND oprright = oprleft AND oprnamespace = typnamespace
"""
# For many keys the planner would rather scan the table, not knowing that it would do so for each batch.
MANY_KEYS = 1000
_METHODS = ("seqscan", "hashjoin", "mergejoin")
PREFER_INDEX = "; ".join(["SET LOCAL jit = off", *(f"SET LOCAL enable_{name} = off" for name in _METHODS)])
PREFER_NOTHING = "; ".join(f"SET LOCAL enable_{name} TO DEFAULT" for name in _METHODS)


def render_lookup(
    database: SqlSource, values: Sequence[str], columns: Sequence[Column], keys: pa.RecordBatch
) -> str:
    """`values` has the SQL for each of the columns, and `keys` their text."""
    arrays = list(map(_render_array, keys.columns))
    if len(columns) == 1 and columns[0].kind is not Kind.OTHER:
        return f"{values[0]} = ANY({arrays[0]}::{columns[0].native_type}[])"
    matches = []
    for place, (value, column) in enumerate(zip(values, columns, strict=True)):
        native, equals = column.native_type, "="
        if column.kind is Kind.OTHER:
            # A domain over an enum has no operator of its own.
            value = f"{value}::{native}"
            if "." in native:
                # Nor does one show that is off the search path, as citext's may be.
                [(equals,)] = database.query(FIND_EQUALITY, type=native) or [("=",)]
        matches.append(f"{value} {equals} key{place}::{native}")
    listed = ", ".join(f"{array}::text[]" for array in arrays)
    names = ", ".join(f"key{place}" for place in range(len(arrays)))
    return f"EXISTS (SELECT FROM unnest({listed}) listed({names}) WHERE {' AND '.join(matches)})"


def _render_array(texts: pa.Array) -> str:
    """Return a literal, for a session with standard_conforming_strings."""
    for old, new in (("\\", "\\\\"), ('"', '\\"'), ("'", "''")):
        texts = pc.replace_substring(texts, old, new)
    return """'{"%s"}'""" % '","'.join(texts.to_pylist()) if len(texts) else "'{}'"  # noqa: UP031
