"""Deletes obsolete entries from a file ledger, so that the ledger does not grow with every run."""

import json
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from posixpath import basename, dirname
from typing import Any

from apps.engine.connectors.store import OWN_FOLDER, FileStore

# Recovery looks a claim up within minutes. Only reloading rejected rows looks much further back.
RETENTION = timedelta(days=90)
INTERVAL = timedelta(days=1)
# Keeps the cleanup from delaying a step for long. The next write continues it.
MAX_REMOVALS = 500
STAMP = f"{OWN_FOLDER}/swept"


def clean_up(store: FileStore, decision: str) -> None:
    """Delete old entries. The `decision` file was just written, so its date is the store's current time."""
    written, last = store.stat(decision), store.stat(STAMP)
    if not written or (last and written.modified - last.modified < INTERVAL):
        return

    def list_old(pattern: str) -> list[str]:
        found = {name: store.stat_listed(name) for name in list(store.glob(f"{OWN_FOLDER}/{pattern}"))}
        return [name for name, info in found.items() if info and written.modified - info.modified > RETENTION]

    def find_obsolete() -> Iterator[str]:
        yield from sorted(list_old("files/*/*.turn"), key=lambda name: (dirname(name), len(name), name))
        # A failed write's marker carries no information, so it can go.
        yield from (name for name in list_old("open/*.json") if _is_idle(store, name))
        if decisions := list_old("claims/*.json"):
            needed = _list_needed(store)
            # A fence is kept forever, since the fenced writer may only be paused.
            candidates = (name for name in decisions if basename(name) not in needed)
            yield from (name for name in candidates if _read(store, name).get("outcome") == "done")

    removed = 0
    for name in islice(find_obsolete(), MAX_REMOVALS):
        store.remove(name)
        removed += 1
        if name.endswith(".turn"):
            store.remove_folder(dirname(name))
    if removed < MAX_REMOVALS:
        store.remove(STAMP)
        store.put_if_absent(STAMP, b"")


def _is_idle(store: FileStore, marker: str) -> bool:
    has_decision = store.stat(f"{OWN_FOLDER}/claims/{basename(marker)}")
    return not has_decision and bool(_read(store, marker).get("transactional"))


def _list_needed(store: FileStore) -> set[str]:
    """Return the decision files that hold a watermark, last wrote a file, or are not yet published."""
    turns = [_read(store, name) for name in list(store.glob(f"{OWN_FOLDER}/*/*/*.turn"))]
    claims = {f"{turn.get(key)}.json" for turn in turns for key in ("claim", "follows")}
    return claims | set(map(basename, store.glob(f"{OWN_FOLDER}/open/*.json")))


def _read(store: FileStore, name: str) -> Any:
    """Read a JSON file. If it was just deleted, the error postpones the cleanup until the next write."""
    with store.open(name) as stream:
        return json.load(stream)
