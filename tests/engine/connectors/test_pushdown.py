"""Every database source filters out the old rows of an incremental read on its server, and no others."""

import random
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from apps.engine.connectors import connect
from apps.engine.definition.copy import SourceSpec
from apps.engine.incremental.scales import NUMBER, TIME, VERSION
from tests.engine.connectors.alchemy.test_sqlalchemy import DIALECTS

COLUMNS = {"moment": TIME, "stamp": TIME, "n": NUMBER, "f": NUMBER, "digits": NUMBER, "version": VERSION}
LOWEST = {TIME: "2024-03-10 00:30:00", NUMBER: "1000.1", VERSION: "0x00000000000003E8"}
UNREADABLE = ["2023-02-29", "2020-01-01 25:00", "2020-01-01x", "1x", ""]


def make_rows(format_bytes):
    rng = random.Random(3)
    for number in [*(rng.randrange(1020) for _ in range(150)), 999, 1000, 1001, 10000]:
        moment = datetime(2024, 3, 10, 0, 30) + timedelta(hours=number - 1000)
        zone = rng.choice(["", "Z", "-11:00", "+05:30"])
        stamp = moment.isoformat(rng.choice(" T")) + zone
        yield f"('{moment}', '{stamp}', {number}, {number}.1, '{number}', {format_bytes(f'{number:016x}')})"
    for text in UNREADABLE:
        yield f"(NULL, '{text}', NULL, NULL, '{text}', NULL)"
    yield f"(NULL, '2024-03-09 23:59:00-11:00', NULL, NULL, '01001', {format_bytes('00' * 8 + 'ffff')})"


@pytest.mark.parametrize("system", ["sqlite", "maria", "duck", "house", *DIALECTS])
def test_only_rows_that_are_surely_old_stay_behind(request, steps, make_store, system):
    if system in DIALECTS:
        store = make_store("behind", system)
        endpoint = make_store("other", url=store.url.replace(system, DIALECTS[system], 1)).endpoint
    else:
        store = request.getfixturevalue(system)
        endpoint = store.endpoint
    types = ["timestamp", "text", "int", "float4", "text", "bytea" if system == "postgresql" else "blob"]
    if system == "house":
        types = [
            f"Nullable({held})" for held in ("DateTime", "String", "Int32", "Float32", "String", "String")
        ]
    format_bytes = {"postgresql": "'\\x{}'", "duck": "unhex('{}')", "house": "'{}'"}.get(
        system, "x'{}'"
    ).format
    definition = ", ".join(map("{} {}".format, COLUMNS, types))
    store.run(f"CREATE TABLE s ({definition}) {'ENGINE = Memory' * (system == 'house')}")
    store.run(f"INSERT INTO s VALUES {', '.join(make_rows(format_bytes))}")

    for reading in ({"table": "s"}, {"query": "WITH w AS (SELECT * FROM s) SELECT * FROM w ORDER BY n"}):
        for name, scale in COLUMNS.items():
            if (system, name) == ("house", "version"):
                continue  # it has no type for bytes
            with connect(endpoint) as source:
                reader = source.read(SourceSpec(connection=endpoint.name, **reading), {})
                reader.narrow(name, scale.kind, scale.render(scale.bottom))
                everything = pa.Table.from_batches(reader.scan())[name].combine_chunks()
                reader.narrow(name, scale.kind, LOWEST[scale])
                given = pa.Table.from_batches(reader.scan())[name].to_pylist()
            lowest, places = scale.to_position(LOWEST[scale]), scale.to_positions(everything).to_pylist()
            pairs = zip(everything.to_pylist(), places, strict=True)
            needed = {value for value, place in pairs if place is None or place >= lowest}
            assert len(everything) == 160, (reading, name)
            assert needed <= set(given), (reading, name)
            assert len(given) < 40, (reading, name)
