"""Matching text in the portal's database. CI runs this on SQLite, and on PostgreSQL in the C locale."""

import random
import unicodedata

import pytest
from django.db import connection
from django.db.models.functions import Collate

from apps.core.db.search import match_text, split_words
from apps.runs.models import Run
from apps.runs.web.filters import RunSearch
from tests.support.pages import add_run

# Letters with two or three cases or none, and the signs of LIKE, GLOB and regular expressions.
LETTERS = "aAuUéÉжЖσςΣ0e9東😀"
SIGNS = "%_\\*?[]^$.()|+{}-' \n"


def find(field, text):
    return set(Run.objects.filter(match_text([field], text)).values_list("pk", flat=True))


def test_a_match_is_what_python_finds_without_regard_to_case(prices):
    chance = random.Random(7)

    def draw(alphabet, length):
        return "".join(chance.choices(alphabet, k=length))

    texts = [(draw(LETTERS * 2 + SIGNS, 30), draw(LETTERS, 12)) for _ in range(40)]
    runs = [(add_run(prices, note=note, parameters={"p": value}).pk, note, value) for note, value in texts]
    if connection.vendor == "postgresql":  # The indexes must find all that the text holds.
        connection.cursor().execute("SET LOCAL enable_seqscan = off")
    for _ in range(150):
        for place, field in (1, "note"), (2, "parameters"):
            start = chance.randrange(10)
            piece = chance.choice(runs)[place][start : start + chance.randint(1, 3)].swapcase()
            for text in piece, draw(LETTERS + SIGNS * (field == "note"), 2):
                forms = text.casefold(), text.casefold().replace("\\", "\\\\")
                expected = {run[0] for run in runs if any(one in run[place].casefold() for one in forms)}
                assert find(field, text) == expected, (field, text)


@pytest.mark.parametrize(
    ("stored", "typed", "is_found"),
    [
        (unicodedata.normalize("NFD", "Résumé.csv"), "RÉSUMÉ", True),
        ("STRASSE", "straße", True),
        ("Straße", "STRAẞE", True),
        ("istanbul", "İSTANBUL", True),
        ("Diyarbakır", "DİYARBAKIR", True),
        ("resume", "résumé", False),
    ],
)
def test_other_ways_to_write_the_same_letters(prices, stored, typed, is_found):
    add_run(prices, note=stored)
    assert bool(find("note", typed)) == is_found


def test_a_windows_path_is_found_in_json(prices):
    run = add_run(prices, parameters={"folder": r"C:\drop\Zürich"})
    assert find("parameters", r"c:\drop") == find("parameters", r"drop\zÜrich") == {run.pk}


def test_two_letters_are_found_before_an_i_in_a_turkish_locale(prices):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite has no locales.")
    run = add_run(prices, note="mobil")

    runs = Run.objects.annotate(turkish=Collate("note", "tr-x-icu"))

    assert list(runs.filter(match_text(["turkish"], "ob"))) == [run]


def test_words_lose_only_the_punctuation_around_them():
    words = ["load", "id", "a.b", "shop[2]", ".csv", "...", "100%"]
    assert split_words("load: (`id`). “a.b”, shop[2] .csv ... 100%\0load") == words


@pytest.mark.parametrize(
    "text", ["too_many_errors", "Zürich-west", "region=eu-west", "undone", "2026-03-01", "zq", "ошибка"]
)
def test_an_index_serves_each_way_that_a_run_can_match(viewer, text):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite has no index for text inside a column.")
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL enable_seqscan = off")

    plan = RunSearch().search(Run.objects.order_by(), text, viewer).explain()

    assert ("Bitmap Index Scan on run_search" if text.isascii() else " run_non_ascii ") in plan
