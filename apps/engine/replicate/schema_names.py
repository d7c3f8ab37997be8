"""Matches a source's column names to a replica's, and refuses those that the target cannot take."""

from collections.abc import Sequence

from apps.engine.columns import fold_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.replicate.schema_changes import (
    format_option,
)
from apps.engine.transform.reader import TransformedReader


def match_names(names: Sequence[str], table: TableInfo) -> dict[str, str]:
    """Return the table's name for each loaded one: the same, or else one in another letter case.

    A new column keeps its name. A column that the table computes is left out.
    """
    present = [column.name for column in table.columns]
    free = {fold_name(name): name for name in present if name not in names}
    found = {name: name if name in present else free.pop(fold_name(name), name) for name in names}
    return {name: match for name, match in found.items() if match not in table.computed}


def check_new_names(
    reader: TransformedReader, target: Database, copy: CopySpec, new: Sequence[str], taken: Sequence[str]
) -> None:
    seen = {fold_name(name) for name in taken}
    for name in new:
        problem = ""
        try:
            target.check_name(name)
        except StepError as error:
            problem = error.message.removesuffix(" Shorten it.")
        if fold_name(name) in seen and target.system != "postgresql":
            problem = f"Two columns are named {name} if letter case is ignored, as it is in the target."
        seen.add(fold_name(name))
        if problem:
            option = format_option(copy, "rename", {reader.copied.get(name, name): suggest_name(name)})
            raise StepError("bad_column_name", f"{problem} Give the column another name, as with {option}.")


def suggest_name(name: str) -> str:
    return f"{name.encode()[:56].decode(errors='ignore').strip()}_2"
