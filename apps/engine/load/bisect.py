"""Finds the rows that the database refuses, by bisecting ranges of rows."""

from collections.abc import Callable

from apps.engine.connectors.database import Database, RowRefused

FIRST_STRIDE = 1_000

Attempt = Callable[[int, int], None]
Refuse = Callable[[int, RowRefused], None]


class Bisector:
    """Writes rows in order, and rejects one only if the database refuses it on its own.

    A refused range wastes work, and a short range spends a statement on few rows. So the length of the ranges
    follows the distance between bad rows.
    """

    def __init__(self, database: Database, stride: int | None = None) -> None:
        self.database = database
        self._gap = 2.0 * (stride or FIRST_STRIDE)  # a moving average of the good rows between two bad ones
        self._clean = 0  # good rows since the last bad one

    @property
    def stride(self) -> int:
        return int(max(self._gap, self._clean, 2) // 2)

    def run(self, rows: int, attempt: Attempt, refuse: Refuse) -> None:
        start = 0
        stops: list[int] = []  # where the next ranges must end, the nearest last
        while start < rows:
            stop = stops.pop() if stops else min(start + self.stride, rows)
            try:
                with self.database.savepoint():
                    attempt(start, stop)
                self._clean += stop - start
            except RowRefused as refusal:
                if stop - start > 1:
                    stops += _split(start, stop, refusal.place)
                    continue
                refuse(start, refusal)
                self._gap, self._clean = (3 * self._gap + self._clean) / 4, 0
            start = stop


class RowByRow(Bisector):
    """Writes one row at a time, for rows that are all expected to be refused."""

    @property
    def stride(self) -> int:
        return 1


def _split(start: int, stop: int, place: int | None) -> list[int]:
    """Split on both sides of the row that the database's error names, or else in the middle."""
    if place is None or not 0 <= place < stop - start:
        return [stop, (start + stop) // 2]
    return [start + place + 1, start + place] if place else [start + 1]
