"""Whatever changes at the source meanwhile, verify reports exactly what was done to the target."""

from collections import Counter
from random import Random

import pytest

from apps.engine.compare.digest import BUCKETS
from tests.support.verified import Verified, fill

WAYS = {
    "replica": {},
    "cursor": {"changes": "cursor", "cursor": ["n"]},
    "merge": {"mode": "merge", "deletes": "remove"},
    "replace": {"mode": "replace"},
}


def change(store, random, ids, new_ids, version):
    """Update or delete the rows of `ids`, and insert those of `new_ids`. Return how verify counts that."""
    cut = random.randint(0, len(ids))
    updated, deleted = (", ".join(map(str, [0, *some])) for some in (ids[:cut], ids[cut:]))
    store.run(f"UPDATE t SET v = 'u{random.random()}', n = {version} WHERE id IN ({updated})")
    store.run(f"DELETE FROM t WHERE id IN ({deleted})")
    store.run("INSERT INTO t VALUES " + ", ".join(f"({one}, 'new', {version})" for one in new_ids))
    return Counter(different=cut, missing=len(ids) - cut, extra=len(new_ids))


@pytest.mark.parametrize(
    ("way", "system"),
    [("replica", "sqlite"), ("merge", "sqlite"), ("replace", "postgresql"), ("cursor", "postgresql")],
)
def test_verify_reports_exactly_the_tampering(steps, make_store, way, system):
    random = Random(f"{way} {system}")
    source, target = make_store("shop", system), make_store("dw", system)
    # With more differences than buckets, many a bucket holds both kinds.
    fill(source, 3 * BUCKETS)
    t = Verified(steps, source, target, **WAYS[way]).load()

    for turn, most in enumerate((BUCKETS, 100), 1):
        version = turn * 100_000
        ids = [one for (one,) in source.rows("SELECT id FROM t ORDER BY id")]
        random.shuffle(ids)
        ours, theirs = ids[: random.randint(most // 2, most)], ids[-random.randint(most // 2, most) :]
        new_ids = range(version, version + random.randint(2, 100))
        changed = change(source, random, ours, new_ids[0::2], version)
        tampered = change(target, random, theirs, new_ids[1::2], version + 1)

        assert t.verify() == +tampered + Counter(changed_since=changed.total())

        t.load(is_repair=True)
        assert (t.verify(), t.found["is_equal"]) == ({}, True)
        change(source, random, ids[BUCKETS : BUCKETS + 20], [version - 1], version + 2)
        t.load()
