"""Races between separate connections to the portal's database."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection

from tests.support.stack import PRODUCTION
from tests.support.waiting import wait_for

on_postgresql = pytest.mark.skipif(not PRODUCTION, reason="SQLite has one writer at a time")


def _alone(work, *arguments):
    try:
        return work(*arguments)
    finally:
        connection.close()


def in_background(work, *arguments):
    """Call a function on a connection of its own, and return its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_alone, work, *arguments)
    pool.shutdown(wait=False)
    return future


def race(*works):
    """Start the functions at the same moment, and return their results."""
    barrier = threading.Barrier(len(works))

    def begin(work):
        connection.ensure_connection()
        barrier.wait()
        return work()

    return [future.result(60) for future in [in_background(begin, work) for work in works]]


@contextmanager
def held(lock, then=lambda: None):
    """Keep another connection inside a lock, with whatever `then` wrote uncommitted, until the block ends."""
    is_held, is_over = threading.Event(), threading.Event()

    def hold():
        with lock():
            if PRODUCTION:
                ask("SET LOCAL idle_in_transaction_session_timeout = 0")
            then()
            is_held.set()
            is_over.wait(120)

    holder = in_background(hold)
    wait_for(lambda: is_held.is_set() or (holder.done() and holder.result()))
    try:
        yield
    finally:
        is_over.set()
        holder.result(60)


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return (cursor.fetchone() or [None])[0] if cursor.description else None


def wait_until_blocked(count=1):
    wait_for(lambda: ask("SELECT count(*) FROM pg_locks WHERE NOT granted") >= count)
