"""Removes from a file ledger what nobody will ask for again, so that it does not grow with every run."""

import json
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from posixpath import basename, dirname
from typing import Any

from apps.engine.connectors.store import OWN_FOLDER, FileStore

# Settling asks about a claim within minutes. Only loading rejected rows again looks much further back.
HISTORY = timedelta(days=90)
PAUSE = timedelta(days=1)
# So that no step is held up for long. The next write carries on.
MAX_REMOVALS = 500
STAMP = f"{OWN_FOLDER}/swept"


def sweep(store: FileStore, verdict: str) -> None:
    """`verdict` has just been written, so its date tells the time by the store's own clock."""
    written, last = store.stat(verdict), store.stat(STAMP)
    if not written or (last and written.modified - last.modified < PAUSE):
        return

    def list_old(pattern: str) -> list[str]:
        found = {name: store.stat_listed(name) for name in list(store.glob(f"{OWN_FOLDER}/{pattern}"))}
        return [name for name, info in found.items() if info and written.modified - info.modified > HISTORY]

    def find_spent() -> Iterator[str]:
        yield from sorted(list_old("files/*/*.turn"), key=lambda name: (dirname(name), len(name), name))
        # A failed write's marker says no more than its absence would.
        yield from (name for name in list_old("open/*.json") if _is_idle(store, name))
        if verdicts := list_old("claims/*.json"):
            needed = _list_needed(store)
            # A fence stays for good, since its writer may only be frozen.
            candidates = (name for name in verdicts if basename(name) not in needed)
            yield from (name for name in candidates if _read(store, name).get("outcome") == "done")

    removed = 0
    for name in islice(find_spent(), MAX_REMOVALS):
        store.remove(name)
        removed += 1
        if name.endswith(".turn"):
            store.remove_folder(dirname(name))
    if removed < MAX_REMOVALS:
        store.remove(STAMP)
        store.put_if_absent(STAMP, b"")


def _is_idle(store: FileStore, marker: str) -> bool:
    has_verdict = store.stat(f"{OWN_FOLDER}/claims/{basename(marker)}")
    return not has_verdict and bool(_read(store, marker).get("transactional"))


def _list_needed(store: FileStore) -> set[str]:
    """The verdicts that hold a watermark, were last to write a file, or are not yet carried out."""
    turns = [_read(store, name) for name in list(store.glob(f"{OWN_FOLDER}/*/*/*.turn"))]
    claims = {f"{turn.get(key)}.json" for turn in turns for key in ("claim", "follows")}
    return claims | set(map(basename, store.glob(f"{OWN_FOLDER}/open/*.json")))


def _read(store: FileStore, name: str) -> Any:
    """A file that has just gone raises, which puts the sweep off until the next write."""
    with store.open(name) as stream:
        return json.load(stream)
