from decimal import Decimal

import pytest

VALUES = ["1.5", "0.1234567891", "0." + "1" * 31, "9" * 30, "9" * 36, "NaN"]


@pytest.mark.parametrize(("system", "fitting"), [("maria", [0, 1, 3]), ("duck", [0]), ("house", [0])])
def test_what_a_new_column_cannot_hold_is_rejected_and_never_rounded(
    request, steps, postgres, sqlite, system, fitting
):
    target = request.getfixturevalue(system)
    postgres.run("CREATE TABLE s (id int, v numeric)")
    postgres.run("INSERT INTO s VALUES " + ", ".join(map(repr, enumerate(VALUES))))

    counts = steps.copy(postgres, target, table="s", options={"max_error_percent": 100})

    steps.copy(target, sqlite, table="t", options={"cast": {"v": "text"}})
    loaded = {number: Decimal(text) for number, text in sqlite.rows("SELECT id, v FROM t")}
    assert loaded == {number: Decimal(VALUES[number]) for number in fitting}
    assert counts.failed == len(VALUES) - len(fitting)
