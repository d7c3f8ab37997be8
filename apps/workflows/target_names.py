"""Matches table names as people write them, and finds the target table that a user means."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from apps.core.errors import Invalid
from apps.engine.definition.base import suggest
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.workflows.models import Workflow
from apps.workflows.replicas import explain_unknown_tables, list_copies
from apps.workflows.validity import get_valid_definition

CHOICES_SHOWN = 20


def normalize_name(table: str) -> str:
    return table.casefold().replace('"', "").removeprefix("public.").removeprefix("main.")


def strip_schema(table: str) -> str:
    """Return the bare table name from a name, or from a label such as `warehouse: public.orders`."""
    return normalize_name(table).rpartition(": ")[2].rpartition(".")[2]


def expand_name(workflow: Workflow, connection: str, table: str, *, is_read: bool = False) -> list[str]:
    """Return the name itself or, if it has placeholders, the tables of such a name that runs have used."""
    if not PLACEHOLDER.search(table):
        return [table]
    wildcard = normalize_name(PLACEHOLDER.sub("*", table)).replace("[", "[[]")
    uses = workflow.table_uses.filter(is_read=is_read).order_by("name").values_list("name", flat=True)
    names = [name for own, _, name in (use.partition(": ") for use in uses.distinct()) if own == connection]
    forms = (str.casefold, normalize_name, strip_schema)
    return [name for name in names if any(fnmatchcase(form(name), wildcard) for form in forms)]


def name_targets(workflow: Workflow) -> dict[str, list[CopySpec]]:
    """Return the copies into tables, by names such as `warehouse: orders`. Names that vary are left out."""
    found = defaultdict(list)
    for _, copy in list_copies(workflow):
        if copy.target.table and not PLACEHOLDER.search(copy.target.table):
            found[f"{copy.target.connection}: {copy.target.table}"].append(copy)
    return found


def find_target(workflow: Workflow, typed: str) -> tuple[str, str]:
    """Return the connection and name of the one target table that a user means.

    They may give its name or its source's, with or without the schema, in any case. The closest match wins.
    A child table stands for its parent, whose watermark it shares.
    """
    typed, targets = typed.strip(), name_targets(workflow)
    names = {
        label: {name for copy in copies for name in (label, copy.target.table, copy.source.table) if name}
        for label, copies in targets.items()
    }
    wanted = normalize_name(typed)
    tests: list[Callable[[str], bool]] = [
        typed.__eq__,
        lambda name: normalize_name(name) == wanted,
        lambda name: strip_schema(name) == wanted,
    ]
    # A name without a schema is in its connection's own, which only a run finds out.
    real = workflow.table_uses.values_list("name", flat=True)
    if any(normalize_name(name.rpartition(": ")[2]) == wanted for name in real):
        tests.append(lambda name: normalize_name(name) == strip_schema(typed))
    for test in tests:
        matches = [label for label in names if any(map(test, names[label]))]
        if len(matches) > 1:
            raise Invalid(f"`{typed}` matches several tables. Name one of them: {list_choices(matches)}.")
        if matches:
            target = targets[matches[0]][0].target
            return target.connection, list_family(workflow, target.connection, target.table or "")[0]
    sentences = [f"{workflow} loads no table named `{typed}`."]
    if len(names) > CHOICES_SHOWN:
        sentences.append(suggest(typed, [strip_schema(label) for label in names]))
    if names:
        sentences.append(f"Its tables are {list_choices(names)}.")
    raise Invalid(" ".join(filter(None, [*sentences, explain_unknown_tables(workflow)])))


def list_family(workflow: Workflow, connection: str, table: str) -> list[str]:
    """Return the tables that one copy loads together with this one, the parent first."""
    definition = get_valid_definition(workflow)
    copies = definition.copies.values() if definition else ()
    own = (copy.tables for copy in copies if copy.target.connection == connection and table in copy.tables)
    return max(own, key=len, default=[table])


def list_choices(labels: Iterable[str]) -> str:
    names = [f"`{label}`" for label in labels]
    rest = len(names) - CHOICES_SHOWN
    return ", ".join(names[:CHOICES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
