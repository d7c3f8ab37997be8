"""A ledger made of small files, for stores that have no transactions.

A write stages its files as drafts, then takes the next turn (a numbered lock file) on each file and stream
that it changes, then writes its decision file. That file is the commit: it can be created only once, by the
writer as `done` or by anyone else as `fenced`. The drafts are then moved into place. Any process that finds
a `done` decision completes those moves, which is safe because a draft can be moved only once.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from posixpath import basename
from tempfile import TemporaryFile
from typing import Any, BinaryIO
from uuid import UUID

from apps.engine.connectors.files.ledger_cleanup import clean_up
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, FileStore
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.job import Outcome
from apps.engine.ledger import Record, refuse_fenced, refuse_overtaken
from apps.engine.monitor import FileEvent

TURN_ATTEMPTS = 3


def _hashed_folder(group: str, name: str) -> str:
    return f"{OWN_FOLDER}/{group}/{sha256(name.encode()).hexdigest()[:32]}"


def _decision_file(claim: str) -> str:
    return f"{OWN_FOLDER}/claims/{claim}.json"


def _marker_file(claim: str) -> str:
    return f"{OWN_FOLDER}/open/{claim}.json"


def _number(name: str) -> int:
    return int(basename(name).partition(".")[0])


@dataclass
class _Change:
    follows: str | None  # the claim that last wrote the file
    found: FileInfo | None
    draft: str | None = None


class FileLedger:
    def __init__(self, store: FileStore) -> None:
        self._store = store
        self._claim = ""
        self.is_test_run = False
        self._changes: dict[str, _Change] = {}
        self._events: list[FileEvent] = []
        self._may_have_committed = False

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            first = self._put(_marker_file(str(claim)), {"transactional": transactional})
            if decision := self._get(_decision_file(str(claim))):
                self._store.remove(_marker_file(str(claim)))
                outcome: Outcome = decision["outcome"]
                return outcome
        if not first:
            return "open"
        self._claim = str(claim)
        return None

    def read_latest(self, stream: str) -> Record | None:
        folder = _hashed_folder("streams", stream)
        with self._store.calling("its ledger"):
            if not (claim := self._find_head(folder)[1]):
                return None
            decision = self._require(_decision_file(claim))
            seq = decision["streams"][stream]["seq"]
            return Record(stream, seq, self._require(f"{folder}/{seq}.{claim}.state"), decision["summary"])

    def read_each(self, streams: Sequence[str]) -> list[Record | None]:
        return [self.read_latest(stream) for stream in streams]

    def read_since(self, stream: str, claim: UUID) -> list[Record]:
        records = []
        with self._store.calling("its ledger"):
            current = self._find_head(_hashed_folder("streams", stream))[1]
            # The oldest decisions may have been cleaned up.
            while current and (decision := self._get(_decision_file(current))):
                records.append(Record(stream, decision["streams"][stream]["seq"], None, decision["summary"]))
                if current == str(claim):
                    return records[::-1]
                current = decision["streams"][stream]["follows"]
        return []

    def list_streams(self, prefix: str) -> list[str]:
        with self._store.calling("its ledger"):
            turns = {name: self._get(name) for name in self._store.glob(f"{OWN_FOLDER}/streams/*/*.turn")}
            names = {turn["name"] for turn in turns.values() if turn and turn["name"].startswith(prefix)}
            return sorted(name for name in names if self._find_head(_hashed_folder("streams", name))[1])

    def has_written(self, name: str) -> bool:
        return bool(self._count_turns(_hashed_folder("files", name)))

    def begin_change(self, name: str) -> FileInfo | None:
        """Complete or fence the last write to a file, and return the file's current size and date."""
        if name not in self._changes:
            self._check_not_fenced()
            if not self.is_test_run:
                self._store.prepare_destination(name)
            follows = self._find_head(_hashed_folder("files", name))[1]
            self._changes[name] = _Change(follows, self._store.stat(name))
        return self._changes[name].found

    @contextmanager
    def draft(self, name: str) -> Iterator[BinaryIO]:
        """Yield a stream for the file's new content, which is published when the claim commits."""
        self.begin_change(name)
        if self.is_test_run:
            with TemporaryFile() as scratch:
                yield scratch
            return
        draft = f"{OWN_FOLDER}/drafts/{self._claim}.{basename(_hashed_folder('', name))}"
        with self._store.create_replacement(draft, name) as stream:
            yield stream
        self._changes[name].draft = draft

    def cancel_change(self, name: str) -> None:
        """Discard a file's draft, and leave the file unchanged."""
        if draft := self._changes.pop(name).draft:
            self._store.remove(draft)

    def report_on_commit(self, event: FileEvent) -> None:
        """Queue a file event, to be reported only if the commit succeeds."""
        self._events.append(event)

    def commit(self, claim: UUID, summary: dict[str, Any], records: Sequence[Record], *, keep: int) -> None:
        moves = {change.draft: name for name, change in self._changes.items() if change.draft}
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            for name in moves.values():
                self._take_file(name)
            streams = {record.stream: self._take_stream(record) for record in records}
        decision = {"outcome": "done", "summary": summary, "moves": moves, "streams": streams}
        self._may_have_committed = True
        try:
            if won := self._put(_decision_file(self._claim), decision):
                self._finish(self._claim, decision)
        except (OSError, StepError):
            raise CommitInDoubt(f"Connection {self._store.endpoint.name} failed while publishing.") from None
        if not won:
            self._may_have_committed = False
            raise refuse_fenced()
        self._store.monitor.file_events.extend(self._events)
        with suppress(OSError, ValueError, StepError):
            for record in records:
                for name in list(self._store.glob(f"{_hashed_folder('streams', record.stream)}/*.state")):
                    if _number(name) <= record.seq - keep:
                        self._store.remove(name)
            clean_up(self._store, _decision_file(self._claim))

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            decision = self._resolve(str(claim))
        return decision["outcome"], decision.get("summary")

    def close(self) -> None:
        """Delete the drafts of a claim that has not committed."""
        if self._claim and not self._may_have_committed:
            with suppress(OSError, StepError):
                self._finish(self._claim, {})

    def _resolve(self, claim: str) -> Any:
        if not (decision := self._get(_decision_file(claim))):
            partial = (marker := self._get(_marker_file(claim))) and not marker["transactional"]
            self._put(_decision_file(claim), {"outcome": "open" if partial else "fenced"})
            decision = self._require(_decision_file(claim))
        self._finish(claim, decision)
        return decision

    def _finish(self, claim: str, decision: dict[str, Any]) -> None:
        for draft, name in decision.get("moves", {}).items():
            if not draft.startswith(f"{OWN_FOLDER}/drafts/{claim}."):
                raise self._refuse_damaged(_decision_file(claim))
            try:
                self._store.move(draft, self._store.locate(name))
            except FileNotFoundError:
                if self._store.stat(draft):
                    raise
        for draft in list(self._store.glob(f"{OWN_FOLDER}/drafts/{claim}.*")):
            self._store.remove(draft)
        if decision:
            self._store.remove(_marker_file(claim))

    def _find_head(self, folder: str) -> tuple[int, str | None]:
        """Return the last turn's number and the last committed claim. A writer first resolves that turn."""
        for _ in range(TURN_ATTEMPTS):
            if not (number := self._count_turns(folder)):
                return 0, None
            if not (turn := self._get(f"{folder}/{number}.turn")):
                continue  # A later turn has just replaced it.
            claim = turn["claim"]
            decision = (
                self._resolve(claim) if self._claim not in ("", claim) else self._get(_decision_file(claim))
            )
            return number, claim if decision and decision["outcome"] == "done" else turn["follows"]
        raise refuse_overtaken()

    def _count_turns(self, folder: str) -> int:
        return max(map(_number, self._store.glob(f"{folder}/*.turn")), default=0)

    def _take_turn(self, folder: str, name: str, follows: str | None) -> None:
        for _ in range(TURN_ATTEMPTS):
            self._check_not_fenced()
            number, head = self._find_head(folder)
            if head != follows:
                break
            turn = {"claim": self._claim, "follows": follows, "name": name}
            # Old turns are deleted, so a writer that was paused could reuse one of their numbers.
            if self._put(f"{folder}/{number + 1}.turn", turn) and self._count_turns(folder) == number + 1:
                for old in list(self._store.glob(f"{folder}/*.turn")):
                    if _number(old) < number:
                        self._store.remove(old)
                return
        raise refuse_overtaken()

    def _take_file(self, name: str) -> None:
        change = self._changes[name]
        self._take_turn(_hashed_folder("files", name), name, change.follows)
        if self._store.stat(name) != change.found:
            message = f"Another program changed {name} during the copy, so nothing was written. Run again."
            raise StepError("file_changed", message, transient=True)

    def _take_stream(self, record: Record) -> dict[str, Any]:
        folder = _hashed_folder("streams", record.stream)
        self._check_not_fenced()
        follows = self._find_head(folder)[1]
        if record.seq != 1 + (
            self._require(_decision_file(follows))["streams"][record.stream]["seq"] if follows else 0
        ):
            raise refuse_overtaken()
        self._take_turn(folder, record.stream, follows)
        self._put(f"{folder}/{record.seq}.{self._claim}.state", record.state)
        return {"seq": record.seq, "follows": follows}

    def _check_not_fenced(self) -> None:
        """Stop a fenced writer before it can fence the writer that replaced it."""
        if self._store.stat(_decision_file(self._claim)):
            raise refuse_fenced()

    def _put(self, name: str, content: object) -> bool:
        return self._store.put_if_absent(name, json.dumps(content).encode())

    def _get(self, name: str) -> Any:
        try:
            with self._store.open(name) as stream:
                return json.load(stream)
        except FileNotFoundError:
            return None
        except ValueError:
            raise self._refuse_damaged(name) from None

    def _require(self, name: str) -> Any:
        if not self._store.stat(name):
            raise self._refuse_damaged(name)
        return self._get(name)

    def _refuse_damaged(self, name: str) -> StepError:
        message = f"{name} in connection {self._store.endpoint.name} is missing or damaged. Restore it."
        return StepError("ledger_changed", message)
