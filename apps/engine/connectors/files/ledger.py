"""A ledger made of small files, for stores that have no transactions.

A write prepares drafts, takes the next turn on each file and stream that it changes, and then enters its
verdict. That one file is the commit: it can be made only once, by the writer as `done` or by anyone else as
`fenced`. Publishing follows. Whoever finds a verdict of `done` finishes it, and a draft can move only once.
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

from apps.engine.connectors.files.ledger_sweep import sweep
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, FileStore
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.ledger import Outcome, Record, refuse_overtaken
from apps.engine.monitor import FileEvent

TURN_ATTEMPTS = 3


def _place(group: str, name: str) -> str:
    return f"{OWN_FOLDER}/{group}/{sha256(name.encode()).hexdigest()[:32]}"


def _verdict(claim: str) -> str:
    return f"{OWN_FOLDER}/claims/{claim}.json"


def _marker(claim: str) -> str:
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
        self.rehearsing = False
        self._changes: dict[str, _Change] = {}
        self._events: list[FileEvent] = []
        self._may_have_committed = False

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            first = self._put(_marker(str(claim)), {"transactional": transactional})
            if verdict := self._get(_verdict(str(claim))):
                self._store.remove(_marker(str(claim)))
                outcome: Outcome = verdict["outcome"]
                return outcome
        if not first:
            return "open"
        self._claim = str(claim)
        return None

    def read_latest(self, stream: str) -> Record | None:
        place = _place("streams", stream)
        with self._store.calling("its ledger"):
            if not (claim := self._find_head(place)[1]):
                return None
            verdict = self._need(_verdict(claim))
            seq = verdict["streams"][stream]["seq"]
            return Record(stream, seq, self._need(f"{place}/{seq}.{claim}.state"), verdict["summary"])

    def read_each(self, streams: Sequence[str]) -> list[Record | None]:
        return [self.read_latest(stream) for stream in streams]

    def read_since(self, stream: str, claim: UUID) -> list[Record]:
        records = []
        with self._store.calling("its ledger"):
            current = self._find_head(_place("streams", stream))[1]
            # The oldest verdicts are swept away.
            while current and (verdict := self._get(_verdict(current))):
                records.append(Record(stream, verdict["streams"][stream]["seq"], None, verdict["summary"]))
                if current == str(claim):
                    return records[::-1]
                current = verdict["streams"][stream]["follows"]
        return []

    def list_streams(self, prefix: str) -> list[str]:
        with self._store.calling("its ledger"):
            turns = {name: self._get(name) for name in self._store.glob(f"{OWN_FOLDER}/streams/*/*.turn")}
            names = {turn["name"] for turn in turns.values() if turn and turn["name"].startswith(prefix)}
            return sorted(name for name in names if self._find_head(_place("streams", name))[1])

    def has_written(self, name: str) -> bool:
        return bool(self._count_turns(_place("files", name)))

    def look(self, name: str) -> FileInfo | None:
        """Begin to change a file: finish or fence the last write to it, and say what is there now."""
        if name not in self._changes:
            self._check_not_fenced()
            if not self.rehearsing:
                self._store.prepare_destination(name)
            follows = self._find_head(_place("files", name))[1]
            self._changes[name] = _Change(follows, self._store.stat(name))
        return self._changes[name].found

    @contextmanager
    def draft(self, name: str) -> Iterator[BinaryIO]:
        """Write what the file is to hold once the claim commits."""
        self.look(name)
        if self.rehearsing:
            with TemporaryFile() as scratch:
                yield scratch
            return
        draft = f"{OWN_FOLDER}/drafts/{self._claim}.{basename(_place('', name))}"
        with self._store.create_replacement(draft, name) as stream:
            yield stream
        self._changes[name].draft = draft

    def withdraw(self, name: str) -> None:
        """Leave the file as it is after all."""
        if draft := self._changes.pop(name).draft:
            self._store.remove(draft)

    def announce(self, event: FileEvent) -> None:
        """Report an event once it has really happened."""
        self._events.append(event)

    def commit(self, claim: UUID, summary: dict[str, Any], records: Sequence[Record], *, keep: int) -> None:
        moves = {change.draft: name for name, change in self._changes.items() if change.draft}
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            for name in moves.values():
                self._take_file(name)
            streams = {record.stream: self._take_stream(record) for record in records}
        verdict = {"outcome": "done", "summary": summary, "moves": moves, "streams": streams}
        self._may_have_committed = True
        try:
            if won := self._put(_verdict(self._claim), verdict):
                self._finish(self._claim, verdict)
        except (OSError, StepError):
            raise CommitInDoubt(f"Connection {self._store.endpoint.name} failed while publishing.") from None
        if not won:
            self._may_have_committed = False
            raise _refuse_fenced()
        self._store.monitor.file_events.extend(self._events)
        with suppress(OSError, ValueError, StepError):
            for record in records:
                for name in list(self._store.glob(f"{_place('streams', record.stream)}/*.state")):
                    if _number(name) <= record.seq - keep:
                        self._store.remove(name)
            sweep(self._store, _verdict(self._claim))

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        with self._store.calling(f"its ledger in {OWN_FOLDER}", writing=True):
            verdict = self._settle(str(claim))
        return verdict["outcome"], verdict.get("summary")

    def close(self) -> None:
        """Give up a claim that has not committed, and its drafts."""
        if self._claim and not self._may_have_committed:
            with suppress(OSError, StepError):
                self._finish(self._claim, {})

    def _settle(self, claim: str) -> Any:
        if not (verdict := self._get(_verdict(claim))):
            partial = (marker := self._get(_marker(claim))) and not marker["transactional"]
            self._put(_verdict(claim), {"outcome": "open" if partial else "fenced"})
            verdict = self._need(_verdict(claim))
        self._finish(claim, verdict)
        return verdict

    def _finish(self, claim: str, verdict: dict[str, Any]) -> None:
        for draft, name in verdict.get("moves", {}).items():
            if not draft.startswith(f"{OWN_FOLDER}/drafts/{claim}."):
                raise self._refuse_damaged(_verdict(claim))
            try:
                self._store.move(draft, self._store.locate(name))
            except FileNotFoundError:
                if self._store.stat(draft):
                    raise
        for draft in list(self._store.glob(f"{OWN_FOLDER}/drafts/{claim}.*")):
            self._store.remove(draft)
        if verdict:
            self._store.remove(_marker(claim))

    def _find_head(self, place: str) -> tuple[int, str | None]:
        """The last turn's number, and the last claim that committed. A writer settles that turn first."""
        for _ in range(TURN_ATTEMPTS):
            if not (number := self._count_turns(place)):
                return 0, None
            if not (turn := self._get(f"{place}/{number}.turn")):
                continue  # A later turn has just replaced it.
            claim = turn["claim"]
            verdict = self._settle(claim) if self._claim not in ("", claim) else self._get(_verdict(claim))
            return number, claim if verdict and verdict["outcome"] == "done" else turn["follows"]
        raise refuse_overtaken()

    def _count_turns(self, place: str) -> int:
        return max(map(_number, self._store.glob(f"{place}/*.turn")), default=0)

    def _take_turn(self, place: str, name: str, follows: str | None) -> None:
        for _ in range(TURN_ATTEMPTS):
            self._check_not_fenced()
            number, head = self._find_head(place)
            if head != follows:
                break
            turn = {"claim": self._claim, "follows": follows, "name": name}
            # Old turns are deleted, so a writer that was frozen could take one of their numbers.
            if self._put(f"{place}/{number + 1}.turn", turn) and self._count_turns(place) == number + 1:
                for old in list(self._store.glob(f"{place}/*.turn")):
                    if _number(old) < number:
                        self._store.remove(old)
                return
        raise refuse_overtaken()

    def _take_file(self, name: str) -> None:
        change = self._changes[name]
        self._take_turn(_place("files", name), name, change.follows)
        if self._store.stat(name) != change.found:
            message = f"Another program changed {name} during the copy, so nothing was written. Run again."
            raise StepError("file_changed", message, transient=True)

    def _take_stream(self, record: Record) -> dict[str, Any]:
        place = _place("streams", record.stream)
        self._check_not_fenced()
        follows = self._find_head(place)[1]
        if record.seq != 1 + (
            self._need(_verdict(follows))["streams"][record.stream]["seq"] if follows else 0
        ):
            raise refuse_overtaken()
        self._take_turn(place, record.stream, follows)
        self._put(f"{place}/{record.seq}.{self._claim}.state", record.state)
        return {"seq": record.seq, "follows": follows}

    def _check_not_fenced(self) -> None:
        """So that a writer who was given up does not go on to fence the one who replaced it."""
        if self._store.stat(_verdict(self._claim)):
            raise _refuse_fenced()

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

    def _need(self, name: str) -> Any:
        if not self._store.stat(name):
            raise self._refuse_damaged(name)
        return self._get(name)

    def _refuse_damaged(self, name: str) -> StepError:
        message = f"{name} in connection {self._store.endpoint.name} is missing or damaged. Restore it."
        return StepError("ledger_changed", message)


def _refuse_fenced() -> StepError:
    return StepError("claim_fenced", "This attempt was given up before it committed, so it wrote nothing.")
