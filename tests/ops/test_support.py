"""The fixtures that other tests trust."""

import psycopg
from django.contrib.auth.models import User


def test_each_postgres_database_starts_empty(make_postgres_database):
    with psycopg.connect(make_postgres_database()) as first:
        first.execute("CREATE TABLE orders (id int)")

    with psycopg.connect(make_postgres_database()) as second:
        assert second.execute("SELECT to_regclass('orders')").fetchone() == (None,)


def test_browser_reports_errors_beside_the_orm(transactional_db, page, page_problems):
    User.objects.create(username="ada")

    with page.expect_console_message():
        page.set_content("<script>console.error('broken')</script>")

    assert "broken" in page_problems.pop()
    assert User.objects.get().username == "ada"
