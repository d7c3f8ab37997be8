"""Notices that a load's rows come in the order of their key, which saves searching them for repeats."""

import pyarrow as pa

from apps.engine.columns import Kind
from apps.engine.load.plan import Plan


class KeyOrder:
    def __init__(self, plan: Plan) -> None:
        own = [column for column in plan.key_columns if column.name not in plan.scope]
        # True while each key is above the last. Only for whole numbers is that so in every system.
        self.is_rising = [column.kind for column in own] == [Kind.INTEGER]
        self._place = plan.names.index(own[0].name) if self.is_rising else 0
        self._last: int | None = None

    def add(self, rows: pa.RecordBatch) -> None:
        if not (self.is_rising and len(rows)):
            return
        if rows.column(self._place).null_count:
            self.is_rising = False
            return
        keys = rows.column(self._place).cast(pa.int64()).to_numpy()
        self.is_rising = bool((self._last is None or keys[0] > self._last) and (keys[1:] > keys[:-1]).all())
        self._last = int(keys[-1])
