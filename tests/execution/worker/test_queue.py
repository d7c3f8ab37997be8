from apps.execution.worker import queue


def test_a_wake_up_outside_a_transaction_needs_no_database(monkeypatch, django_db_blocker):
    sent = []
    monkeypatch.setattr(queue, "send", lambda *message: sent.append(message))

    with django_db_blocker.block():
        queue.wake_workers("default")

    assert sent == [("look_for_work", "work.default", "default", 1)]
