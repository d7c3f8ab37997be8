"""Makes, reads, advances and drops a logical replication slot."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from apps.engine.cdc.postgresql.pgoutput import KINDS, Decoder
from apps.engine.cdc.postgresql.positions import format_lsn
from apps.engine.cdc.postgresql.status import Status
from apps.engine.connectors.postgresql.binary_copy import TRAILER
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.postgresql.reader import HEADER, copy_out
from apps.engine.connectors.tables import quote
from apps.engine.errors import StepError

BUSY_SECONDS = 120
EVICT_SECONDS = 2
CREATE_SECONDS = 60
FLUSH_SECONDS = 60
PAUSE_SECONDS = 0.05
CHUNK_BYTES = 1024 * 1024
PAGE_BYTES, PAGE_HEADER_BYTES, SEGMENT_HEADER_BYTES = 8192, 24, 40

PEEK = f"""
    COPY (
        SELECT data FROM pg_logical_slot_peek_binary_changes(
            :slot, :end::pg_lsn, NULL, 'proto_version', '1', 'publication_names', :publication)
        WHERE get_byte(data, 0) IN {tuple(KINDS)}
    ) TO STDOUT (FORMAT binary)
"""
OF_SLOT = "FROM pg_replication_slots WHERE slot_name = :slot AND database = current_database()"
ADVANCE = f"""
    SELECT pg_replication_slot_advance(slot_name, greatest(confirmed_flush_lsn, :end::pg_lsn)) {OF_SLOT}
    AND wal_status <> 'lost'
"""


class ReplicationSlot:
    def __init__(self, source: PostgreSQL, name: str) -> None:
        self.source, self.name = source, name

    def create(self) -> None:
        self.source.monitor.log(
            f"Making the replication slot {self.name}, once open transactions have ended."
        )
        try:
            with self.source.administering(lock_timeout=f"{CREATE_SECONDS}s"):
                self.source.query(
                    "SELECT pg_create_logical_replication_slot(:slot, 'pgoutput')", slot=self.name
                )
        except StepError as error:
            if error.code != "lock_not_available":
                raise
            raise StepError(
                "slot_not_made",
                f"The replication slot could not be made, since a transaction on the server of connection "
                f"{self.source.endpoint.name} stayed open for over {CREATE_SECONDS} seconds. Run again "
                "once it has ended. Look for it in pg_stat_activity and pg_prepared_xacts.",
                transient=True,
            ) from None

    def read_confirmed(self) -> int | None:
        """Return where reading would start, 0 while the slot is being made, or None if there is none."""
        sql = f"SELECT coalesce(confirmed_flush_lsn - '0/0', 0) {OF_SLOT}"
        return next((int(lsn) for (lsn,) in self.source.query(sql, slot=self.name)), None)

    def wait_until_made(self) -> None:
        """Wait for another session that is making the slot, such as that of a worker which has died."""
        deadline = time.monotonic() + BUSY_SECONDS
        while self.read_confirmed() == 0:
            self._pause(deadline)

    def peek(self, publication: str, end: int, decoder: Decoder) -> None:
        """Decode up to an LSN, inside the source's transaction, which a failure leaves usable."""
        source = self.source
        names = {"slot": self.name, "end": format_lsn(end), "publication": quote(publication)}

        def read() -> None:
            source.execute("SAVEPOINT towpath_peek")
            try:
                with closing(copy_out(source, source.quote_parameters(PEEK, names), CHUNK_BYTES)) as chunks:
                    for number, (data, _, _, is_last) in enumerate(chunks):
                        start = 0 if number else len(HEADER)
                        decoder.feed(bytes(data), start, len(data) - is_last * len(TRAILER))
                        source.monitor.check()
            except StepError as error:
                if not error.transient or error.code == "configuration_limit_exceeded":
                    source.execute("ROLLBACK TO SAVEPOINT towpath_peek")
                raise

        self._retry_while_busy(read)

    def advance(self, end: int, *, is_far: bool) -> None:
        """Let the server discard the log before an LSN."""

        def advance() -> None:
            with self.source.administering():
                # One call moves restart_lsn, which is what keeps WAL, only about as far as the call before.
                for _ in range(2 if is_far else 1):
                    self.source.query(ADVANCE, slot=self.name, end=format_lsn(end))

        self._retry_while_busy(advance)

    def drop(self) -> None:
        """Drop the slot if it exists. A session that goes on using it is ended."""
        patience = time.monotonic() + EVICT_SECONDS

        def drop() -> None:
            if time.monotonic() > patience:
                with suppress(StepError):  # It may be another role's session.
                    self.source.query(f"SELECT pg_terminate_backend(active_pid) {OF_SLOT}", slot=self.name)
            try:
                self.source.query(f"SELECT pg_drop_replication_slot(slot_name) {OF_SLOT}", slot=self.name)
            except StepError as error:
                if error.code != "undefined_object":
                    raise

        self._retry_while_busy(drop)

    def _retry_while_busy(self, use: Callable[[], None]) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                return use()
            except StepError as error:
                if error.code != "object_in_use":
                    raise
            self._pause(deadline)

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise StepError(
                "slot_busy",
                f"Another session has used the replication slot {self.name} for over {BUSY_SECONDS} seconds. "
                "Look for its active_pid in pg_replication_slots. Each step needs a slot of its own.",
                transient=True,
            )
        self.source.monitor.stopped.wait(PAUSE_SECONDS)
        self.source.monitor.check()


def wait_for_flush(source: PostgreSQL, status: Status) -> int:
    """Return an LSN past all that the snapshot holds, once the log can be decoded that far.

    Decoding ends where the log is flushed, and with synchronous_commit off a commit is visible before that.
    """
    end, flushed, began = status.inserted, status.flushed, time.monotonic()
    # At the start of a page, the next record's place is past a header that is not written yet.
    if end % status.segment_bytes == SEGMENT_HEADER_BYTES or end % PAGE_BYTES == PAGE_HEADER_BYTES:
        end -= end % PAGE_BYTES
    looks = 0
    while flushed < end:
        if looks == 3:
            # The server flushes a page that is not full only for a commit. This one changes nothing.
            source.side_session.query("SELECT pg_current_xact_id()")
        if time.monotonic() - began > FLUSH_SECONDS:
            message = (
                f"The server of connection {source.endpoint.name} is not flushing its log. Check its disk."
            )
            raise StepError("log_not_flushed", message, transient=True)
        source.monitor.stopped.wait(min(0.002 * looks**2, PAUSE_SECONDS))
        [(flushed,)] = source.query("SELECT pg_current_wal_flush_lsn() - '0/0'")
        looks += 1
    return end
