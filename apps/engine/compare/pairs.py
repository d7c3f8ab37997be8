"""Lines up the two versions of each different row, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from apps.engine.columns import Batch
from apps.engine.compare.hashes import KEY, KEY_CHECK
from apps.engine.compare.normalize import RowFormat
from apps.engine.compare.sides import join_batches, take_rows
from apps.engine.formats.read.spool import BatchFile

BUCKET_BYTES = 4 * 1024 * 1024


def align(
    source: Iterable[Batch], target: Iterable[Batch], row_format: RowFormat, size: int
) -> Iterator[tuple[Batch, Batch]]:
    """Yield batches whose rows have the same keys in the same order.

    Both sides are normalized and hold the same keys. `size` is about how many bytes a side has.
    """

    def read_sorted(numbers: list[int]) -> Batch:
        batch = join_batches(map(file.get, numbers))
        records = row_format.hash(batch.data)
        return take_rows(batch, np.lexsort((records[:, KEY_CHECK], records[:, KEY])))

    count = np.uint64(size // BUCKET_BYTES + 1)
    buckets: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    with closing(BatchFile()) as file:
        for side, batches in enumerate((source, target)):
            for batch in batches:
                chosen = row_format.hash(batch.data)[:, KEY] % count
                for bucket in np.unique(chosen).tolist():
                    buckets[bucket][side].append(file.put(take_rows(batch, np.flatnonzero(chosen == bucket))))
        for ours, theirs in buckets.values():
            yield read_sorted(ours), read_sorted(theirs)
