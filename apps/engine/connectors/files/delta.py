"""Refuses a wildcard over a Delta Lake table whose files hold more rows than its current version."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import escape
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from apps.engine.columns import Column, Kind
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read import open_files
from apps.engine.formats.read.partitions import read_partition

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

# Only files that are named as Delta's writers name them cost a search for a log.
DATA_FILE = re.compile(r"(?!\.).*(part-|[0-9a-f]{8}(-[0-9a-f]{4}){3}-).*\.parquet")
COMMIT = re.compile(r"(\d+)\.json")
CHECKPOINT = re.compile(r"(\d+)\.checkpoint(?:\.\d+\.(\d+)|\.[0-9a-f-]{36})?\.(?:parquet|json)")
ADVICE = "Write the table out as plain Parquet files, and read those."

Action = tuple[str, dict[str, Any]]  # add, remove or sidecar, and its fields


def check_not_replaced(store: "FileStore", paths: Iterable[str]) -> None:
    for root, folders in _group_folders(paths):
        with store.calling(root or "its folder"):
            if log := _list_log(store, root):
                _check_folders(store, sorted(folders), _read_current(store, log))


def check_not_rewritten(store: "FileStore", new: Iterable[str], unlisted: Iterable[str]) -> None:
    """Refuse to append a table's new files if they may hold the rows of loaded files that have gone."""
    loaded = sorted(filter(_is_data_file, unlisted))
    for root, folders in _group_folders(new) if loaded else ():
        layouts = {tuple(read_partition(f"{folder}/")) for folder in folders}
        with store.calling(root or "its folder"):
            for path in loaded if _list_log(store, root) else ():
                # Rows stay in their partition, unless the table is partitioned by other columns.
                is_apart = posixpath.dirname(path) not in folders and layouts == {tuple(read_partition(path))}
                if _split_table(path)[0] == root and not is_apart and not store.stat(store.locate(path)):
                    raise StepError(
                        "delta_table",
                        f"{path} was loaded, and its Delta table has dropped it since, so the new files may "
                        "hold its rows again. Use `mode: merge`, or Truncate and Reset.",
                    )


def _list_log(store: "FileStore", root: str) -> list[str]:
    return list(store.glob(posixpath.join(escape(root), "_delta_log/*")))


def _group_folders(paths: Iterable[str]) -> list[tuple[str, set[str]]]:
    """Return each table's folder, with the folders in it that hold these files."""
    tables = defaultdict(set)
    for path in filter(_is_data_file, paths):
        tables[_split_table(path)[0]].add(posixpath.dirname(path))
    return sorted(tables.items())


def _check_folders(store: "FileStore", folders: Sequence[str], current: dict[str, bool]) -> None:
    # Every file counts, since a copy that takes only new files may have loaded the replaced one before.
    for folder in folders:
        for path in filter(_is_data_file, store.glob(posixpath.join(escape(folder), "*.parquet"))):
            if (name := _split_table(path)[1]) not in current:
                raise StepError(
                    "delta_table",
                    f"{path} belongs to an earlier version of a Delta table, or to a write that has not "
                    f"committed, so rows could come twice. {ADVICE}",
                )
            if current[name]:
                raise StepError("delta_table", f"{path} has rows that its Delta table has deleted. {ADVICE}")


def _is_data_file(path: str) -> bool:
    return bool(DATA_FILE.fullmatch(posixpath.basename(path)))


def _split_table(path: str) -> tuple[str, str]:
    """Return the table's folder, which is above any `column=value` folders, and the path within it."""
    folder, name = posixpath.split(path)
    while "=" in posixpath.basename(folder):
        folder, partition = posixpath.split(folder)
        name = f"{partition}/{name}"
    return folder, name


def _read_current(store: "FileStore", log: Sequence[str]) -> dict[str, bool]:
    """Return the files of the table's current version, each with whether some of its rows are deleted."""
    version, checkpoint = _find_checkpoint(log)
    commits = {int(found[1]): path for path in log if (found := COMMIT.fullmatch(posixpath.basename(path)))}
    current: dict[str, bool] = {}
    for path in (*checkpoint, *(commits[number] for number in sorted(commits) if number > version)):
        added = {}
        for kind, action in _read_actions(store, path):
            name = _split_table(unquote(action["path"]))[1]
            if kind == "add":
                added[name] = bool(action.get("deletionVector"))
            elif path not in checkpoint:
                current.pop(name, None)
        # One commit may remove a file and add it again, in either order.
        current |= added
    return current


def _find_checkpoint(log: Sequence[str]) -> tuple[int, list[str]]:
    """Return the version and the files of the newest checkpoint that has all its parts."""
    checkpoints = defaultdict(list)
    for path in log:
        if found := CHECKPOINT.fullmatch(posixpath.basename(path)):
            checkpoints[int(found[1]), int(found[2] or 1)].append(path)
    whole = ((version, paths) for (version, parts), paths in checkpoints.items() if len(paths) >= parts)
    return max(whole, default=(-1, []))


def _read_actions(store: "FileStore", path: str) -> Iterator[Action]:
    """Yield the additions and removals in one file of the log, and in the sidecar files that it names."""
    for kind, action in _parse_actions(store, path):
        if kind == "sidecar":
            name = posixpath.basename(unquote(action["path"]))
            yield from _parse_actions(store, posixpath.join(posixpath.dirname(path), "_sidecars", name))
        else:
            yield kind, action


def _parse_actions(store: "FileStore", path: str) -> Iterator[Action]:
    files, options = store.list_files(path), FileOptions(format="jsonl" if path.endswith(".json") else None)
    with open_files(files, options, store.monitor, connection=store.endpoint.name) as log:
        kinds = [kind for kind in ("add", "remove", "sidecar") if kind in log.names]
        log.select(dict.fromkeys(kinds, Column("", Kind.JSON)))
        for batch in log.batches() if kinds else ():
            if batch.rejects:
                raise _refuse_log(path)
            for kind in kinds:
                for text in batch.data[kind].drop_null().to_pylist():
                    yield kind, _parse_action(text, path)


def _parse_action(text: str, path: str) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        if isinstance((action := json.loads(text))["path"], str):
            return dict(action)
    raise _refuse_log(path)


def _refuse_log(path: str) -> StepError:
    return StepError("delta_table", f"{path} is not a valid part of a Delta table's log. {ADVICE}")
