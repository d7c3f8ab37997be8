"""A ledger without transactions. Its rows are only added; what decides is where a staged table is.

A writer stages, enters its plan, checks that its claim is not closed, and commits by one rename. A new table
or a replacement takes the target's name. An append takes the name `..._due`, from which anyone may move its
rows into the target. Settling closes the claim and then renames the stages away. So a writer either sees
that it is closed, or has its stage taken from it, or has committed already, which the stage's UUID shows. A
writer settles earlier claims on its tables first, since its own swap would remove their evidence.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pyarrow as pa

from apps.engine.connectors.clickhouse import staging
from apps.engine.connectors.clickhouse.session import Session
from apps.engine.connectors.clickhouse.staging import Stage, quote_table
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.job import Outcome
from apps.engine.ledger import NAME, Ledger, Record, refuse_fenced, refuse_overtaken
from apps.engine.monitor import Monitor

if TYPE_CHECKING:
    from apps.engine.connectors.clickhouse.database import ClickHouse

FIELDS = ("claim", "phase", "stream", "seq", "state", "details")
DEFINITION = """
    (claim String, phase String, stream String, seq Int64, state String, details String,
     pruned UInt8 DEFAULT 0, entered_at DateTime DEFAULT now())
    ENGINE = ReplacingMergeTree(pruned) ORDER BY (stream, seq, claim, phase)
"""
# A late settlement may miss the evidence that an earlier one saw, so the first of these counts.
OUTCOMES: tuple[Outcome, ...] = ("done", "open", "fenced")
# How long a replace waits for other programs' statements on the table that it has swapped out.
LAST_USE_SECONDS = 30


class StageLedger(Ledger):
    def __init__(self, database: "ClickHouse") -> None:
        self.database = database
        self.session: Session = database.session
        self.schema = database.endpoint.database
        self.table = quote_table(self.schema, NAME)
        self.done = f"claim IN (SELECT claim FROM {self.table} WHERE stream = '' AND phase = 'done')"
        self.found = False

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        self.session.profile.check_writable()
        self._create_if_missing()
        if phases := self._read(str(claim)):
            return next((outcome for outcome in OUTCOMES if outcome in phases), "open")
        self._enter(str(claim), "claimed" if transactional else "direct")
        self.database.claim, self.database.is_direct = claim, not transactional
        # Settling may have looked just before that entry, and promised that nothing would be written.
        if not transactional and "closed" in self._read(str(claim)):
            return "fenced"
        return None

    def read_each(self, streams: Sequence[str]) -> list[Record | None]:
        if self.database.claim:
            self._settle_competing(set(streams))
        found = (self._select("state", "ORDER BY seq DESC LIMIT 1", stream=stream) for stream in streams)
        return [records[0] if records else None for records in found]

    def read_since(self, stream: str, claim: UUID) -> list[Record]:
        first = f"SELECT minOrNull(seq) FROM {self.table} WHERE claim = :claim AND stream = :stream"
        rest = f"AND seq >= ({first} AND {self.done}) ORDER BY seq"
        return self._select("''", rest, stream=stream, claim=str(claim))

    def list_streams(self, prefix: str) -> list[str]:
        if not self._exists():
            return []
        sql = f"SELECT DISTINCT stream FROM {self.table} WHERE stream != '' AND startsWith(stream, :prefix)"
        return sorted(stream for (stream,) in self.session.query(sql, prefix=prefix))

    def commit(self, claim: UUID, summary: dict[str, Any], records: Sequence[Record], *, keep: int) -> None:
        database, own = self.database, str(claim)
        if not database.stages:
            database.stage_token()
        stages = list(database.stages.values())
        touched = [*(quote_table(one.schema, one.target) for one in stages), *(one.stream for one in records)]
        plan = {"summary": summary, "stages": [asdict(stage) for stage in stages], "touched": touched}
        rows = [(own, "ready", r.stream, r.seq, json.dumps(r.state), json.dumps(summary)) for r in records]
        self._add([*rows, (own, "ready", "", 0, "", json.dumps(plan))])
        self._check_no_conflict(own, records, stages, touched)
        database.monitor.check()
        # From here on the stages are evidence, and Stop must not interrupt the commit.
        database.stages, self.session.monitor = {}, Monitor()
        try:
            for stage in stages:
                self._publish(stage)
            self._enter(own, "done")
        except StepError as error:
            raise CommitInDoubt(error.message) from None
        try:
            for stage in stages:
                self._discard(stage, stage.due if stage.appends else stage.name, seconds=LAST_USE_SECONDS)
            self._clear_leftovers(own, stages)
        except StepError as error:
            database.monitor.warn(
                "The rows are loaded, but a table named towpath_stage_... could not be dropped. "
                f"The next load tries again. {error.message}"
            )
        with suppress(StepError):
            for record in records:
                self._prune(record.stream, record.seq - keep)

    def _publish(self, stage: Stage) -> None:
        held, target = quote_table(stage.schema, stage.name), quote_table(stage.schema, stage.target)
        if stage.appends:
            # No swap: an insert that another program had under way would end up in the old table.
            self.session.query(f"RENAME TABLE {held} TO {quote_table(stage.schema, stage.due)}")
            staging.hand_over(self.session, stage)
        elif stage.before:
            self.session.query(f"EXCHANGE TABLES {held} AND {target}")
        else:
            self.session.query(f"RENAME TABLE {held} TO {target}")

    def _check_no_conflict(
        self, own: str, records: Sequence[Record], stages: Sequence[Stage], touched: Sequence[str]
    ) -> None:
        self._settle_competing(set(touched))
        if self._read(own).keys() & {"closed", "fenced"}:
            raise refuse_fenced()
        for record in records:
            if self._select("''", f"AND seq >= {record.seq}", stream=record.stream):
                raise refuse_overtaken()
        for stage in stages:
            stage.check_target(self.session)

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        self._create_if_missing()
        own, session = str(claim), self.session
        self._enter(own, "closed")
        self._set_aside(claim)
        plan = json.loads(self._read(own).get("ready", "{}"))
        stages = [Stage(**stage) for stage in plan.get("stages", ())]
        landed = [stage for stage in stages if self._has_landed(stage)]
        if not (phases := self._read(own)).keys() & set(OUTCOMES):
            for stage in landed:
                if stage.appends:
                    staging.hand_over(session, stage)
            is_whole = landed and landed == stages
            self._enter(own, "done" if is_whole else "open" if landed or "direct" in phases else "fenced")
        phases = self._read(own)
        outcome = next(outcome for outcome in OUTCOMES if outcome in phases)
        replaced = {f"{stage.name}_aside": stage for stage in (stages if outcome == "done" else landed)}
        for schema, name in self._list_tables(staging.name_stage(claim)):
            if name in replaced:
                self._discard(replaced[name], name)
            else:
                session.query(f"DROP TABLE IF EXISTS {quote_table(schema, name)}")
        for stage in landed:
            if not stage.before:
                self._discard(stage, stage.name)
        if outcome == "done":
            # The worker may have died while the old table was detached, and so not listed.
            for stage in stages:
                if stage.replaces:
                    self._discard(stage, stage.name)
        return outcome, plan["summary"] if outcome == "done" else None

    def _set_aside(self, claim: UUID) -> None:
        for schema, name in self._list_tables(staging.name_stage(claim)):
            if not name.endswith(("_aside", "_due")):
                try:
                    self.session.query(
                        f"RENAME TABLE {quote_table(schema, name)} TO {quote_table(schema, name + '_aside')}"
                    )
                except StepError as error:
                    if error.code != "unknown_table":
                        raise

    def _has_landed(self, stage: Stage) -> bool:
        place = stage.due if stage.appends else stage.target
        return staging.find_identity(self.session, stage.schema, place) == stage.identity

    def _discard(self, stage: Stage, name: str, *, seconds: float = 0) -> bool:
        """Drop what publishing left, unless it is a replaced table that was written to in the last moment.

        False where another program is still using that table.
        """
        session, monitor, old = self.session, self.database.monitor, quote_table(stage.schema, name)
        if stage.replaces and not staging.await_last_use(
            session, stage.schema, name, seconds=seconds, stopped=monitor.stopped
        ):
            self._enter(staging.find_claim(name), "detached")
            monitor.log(f"Another program still uses the old {stage.target}. The next load of it clears up.")
            return False
        if stage.target.startswith("towpath_token_"):
            session.query(f"DROP TABLE IF EXISTS {quote_table(stage.schema, stage.target)}")
        elif stage.appends or staging.take_fingerprint(session, stage.schema, name) in (stage.before, ""):
            session.query(f"DROP TABLE IF EXISTS {old}")
        else:
            kept = stage.name.replace("stage", "kept")
            session.query(f"RENAME TABLE {old} TO {quote_table(stage.schema, kept)}")
            monitor.warn(
                f"Something else wrote to {stage.target} just as it was replaced. That version of the table "
                f"is kept as {kept}. Copy from it any rows that should stay."
            )
        return True

    def _clear_leftovers(self, own: str, stages: Sequence[Stage]) -> None:
        """Discard the old versions of these tables that earlier replaces could not."""
        targets = {(stage.schema, stage.target) for stage in stages}
        detached = self.session.query(
            f"SELECT claim FROM {self.table} WHERE stream = '' AND phase IN ('detached', 'cleared') "
            "GROUP BY claim HAVING min(phase) = 'detached'"
        )
        listed = (staging.find_claim(name) for _, name in self._list_tables(staging.PREFIX))
        for claim in {*listed, *(claim for (claim,) in detached)} - {own}:
            if "done" not in (phases := self._read(claim)):
                continue
            earlier = [Stage(**stage) for stage in json.loads(phases["ready"])["stages"]]
            if any((stage.schema, stage.target) in targets for stage in earlier):
                left = [(one, one.name + end) for one in earlier if one.replaces for end in ("", "_aside")]
                if left and all(self._discard(stage, name) for stage, name in left):
                    self._enter(claim, "cleared")

    def _settle_competing(self, touched: set[str]) -> None:
        for claim, plan in self.session.query(
            f"SELECT claim, max(details) FROM {self.table} WHERE stream = '' AND claim != :own "
            f"AND claim NOT IN (SELECT claim FROM {self.table} WHERE stream = '' AND phase IN {OUTCOMES}) "
            "AND phase = 'ready' GROUP BY claim",
            own=str(self.database.claim),
        ):
            if touched.intersection(json.loads(plan)["touched"]):
                self.settle(UUID(claim))

    def _prune(self, stream: str, seq: int) -> None:
        if seq > 0:
            self.session.query(
                f"INSERT INTO {self.table} ({', '.join(FIELDS)}, pruned) "
                f"SELECT claim, phase, stream, seq, '', details, 1 FROM {self.table} FINAL "
                f"WHERE stream = :stream AND seq <= {seq} AND NOT pruned",
                stream=stream,
            )

    def _list_tables(self, prefix: str) -> list[Any]:
        sql = "SELECT database, name FROM system.tables WHERE startsWith(name, :prefix)"
        return self.session.query(sql, prefix=prefix)

    def _select(self, state: str, rest: str, **parameters: str) -> list[Record]:
        if not self._exists():
            return []
        sql = f"SELECT seq, {state}, details FROM {self.table} FINAL WHERE stream = :stream AND {self.done}"
        return [
            Record(parameters["stream"], seq, json.loads(held or "null"), json.loads(summary))
            for seq, held, summary in self.session.query(f"{sql} {rest}", **parameters)
        ]

    def _read(self, claim: str) -> dict[str, str]:
        sql = f"SELECT phase, details FROM {self.table} WHERE stream = '' AND seq = 0 AND claim = :claim"
        return dict(self.session.query(sql, claim=claim))

    def _enter(self, claim: str, phase: str) -> None:
        self._add([(claim, phase, "", 0, "", "")])

    def _add(self, rows: Sequence[tuple[Any, ...]]) -> None:
        table = pa.Table.from_pylist([dict(zip(FIELDS, row, strict=True)) for row in rows])
        self.session.insert(f"{self.table} ({', '.join(FIELDS)})", table)

    def _exists(self) -> bool:
        self.found = self.found or bool(staging.find_identity(self.session, self.schema, NAME))
        return self.found

    def _create_if_missing(self) -> None:
        if not self._exists():
            staging.check_database(self.session, self.schema)
            self.session.query(f"CREATE TABLE IF NOT EXISTS {self.table} {DEFINITION}")
