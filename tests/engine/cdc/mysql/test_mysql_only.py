"""What only MySQL does. With no such server here, its answers and events are made by hand."""

from struct import pack
from types import SimpleNamespace

import pyarrow as pa
import pytest

from apps.engine.cdc.mysql import server
from apps.engine.cdc.mysql.events import HEADER, unpack_transaction
from apps.engine.cdc.mysql.rows import RowFormat


def test_a_compressed_transaction_with_a_partial_update_gives_its_keys():
    # (document JSON, id int), and an update whose second image has options and a bit for the JSON column.
    table_map = bytes(8) + b"\x02db\0\x01t\0" + bytes([2, 245, 3, 1, 4, 0])
    before, after = (b"\0" + pack("<I", 3) + b"abc" + pack("<i", key) for key in (7, 8))
    update = bytes(8) + pack("<H", 5) + b"xyz" + bytes([2, 3, 3]) + before + b"\1\1" + after
    events = [(19, table_map), (39, update)]
    inner = b"".join(HEADER.pack(60, kind, 1, HEADER.size + len(body), 0, 0) + body for kind, body in events)
    packed = pa.compress(inner, "zstd", asbytes=True)
    payload = bytes([2, 1, 0, 3, 1, len(inner), 1, 1, len(packed), 0]) + packed

    assert list(unpack_transaction((40, 0, (1, 500), payload))) == [
        (kind, 60, (1, 500), body) for kind, body in events
    ]
    assert RowFormat(table_map, [1]).read(39, update) == [[pack("<i", 7)], [pack("<i", 8)]]


@pytest.mark.parametrize(
    ("owned", "anonymous", "offset"),
    [
        (["u:5#9:6#3", "u:6#3:7#9", "u:7#9"], ["0"], 900),
        (["u:5#9"], ["0"], 4),
        ([""], ["2", "2", "1", "0", "3"], 900),
        ([""], ["1"], 4),
    ],
)
def test_a_position_does_not_pass_a_transaction_that_has_yet_to_commit(monkeypatch, owned, anonymous, offset):
    def take(answers):
        return answers.pop(0) if len(answers) > 1 else answers[0]

    def query(sql):
        if sql.startswith("SHOW GLOBAL VARIABLES"):
            return {"version": "8.4.3", "server_uuid": "u", "hostname": "db", "port": "3306"}.items()
        if sql.startswith("SHOW GLOBAL STATUS"):
            return [("Uptime", "5"), ("Ongoing_anonymous_transaction_count", take(anonymous))]
        if sql == "SELECT @@GLOBAL.gtid_owned":
            return [(take(owned),)]
        return {"SHOW BINARY LOG STATUS": [("binlog.000012", 900)], "SELECT UNIX_TIMESTAMP()": [(99,)]}[sql]

    waits = []
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append))

    found = server.Server(SimpleNamespace(query=query, is_mariadb=False)).find_committed()

    assert found.place == (12, offset)
    assert waits
