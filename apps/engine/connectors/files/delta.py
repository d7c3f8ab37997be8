"""Refuses a wildcard over a Delta Lake table that still holds the files of its earlier versions."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import escape
from typing import TYPE_CHECKING
from urllib.parse import unquote

from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

# The most commits to read, since each one is a separate file to fetch.
NEWEST_COMMITS = 500


def check_not_replaced(store: "FileStore", paths: Iterable[str]) -> None:
    roots = {_find_root(path) for path in paths if path.endswith(".parquet") and "part-" in path}
    for root in sorted(roots):
        with store.calling(root or "its folder"):
            for name in _list_removed(store, root):
                if store.stat(store.locate(name)):
                    raise StepError(
                        "delta_table",
                        f"{name} belongs to an earlier version of a Delta table, so rows could come twice. "
                        "Write the table out as plain Parquet files, and read those.",
                    )


def _find_root(path: str) -> str:
    """Return the table's folder, which is above any `column=value` partition folders."""
    folder = posixpath.dirname(path).strip("/")
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _list_removed(store: "FileStore", root: str) -> Iterator[str]:
    commits = sorted(store.glob(posixpath.join(escape(root), "_delta_log/*.json")), reverse=True)
    for commit in commits[:NEWEST_COMMITS]:
        store.monitor.check()
        with store.open(commit) as stream:
            removals = [line for line in stream if line.startswith(b'{"remove"')]
        for line in removals:
            with suppress(ValueError, KeyError, TypeError):
                yield posixpath.join(root, unquote(json.loads(line)["remove"]["path"]))
