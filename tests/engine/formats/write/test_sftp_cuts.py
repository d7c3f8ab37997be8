"""An SFTP connection that is cut while it is idle is made again."""

import os
import socket
import threading
from contextlib import suppress
from dataclasses import replace

import paramiko
import pytest

from apps.engine.connectors import connect
from apps.engine.errors import StepError
from tests.support.waiting import wait_for

pytestmark = pytest.mark.parametrize("outbox", ["sftp"], indirect=True)


@pytest.fixture
def cut(steps, outbox):
    """Puts a relay before the server. Calling it cuts every connection, as a firewall does."""
    endpoint, lines = steps.endpoints["outbox"], []

    def pump(source, target):
        with suppress(OSError):
            while piece := source.recv(65_536):
                target.sendall(piece)

    def serve():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", endpoint.port))
                lines.extend(pair)
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    def cut_all():
        while lines:
            with lines.pop() as line, suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        steps.endpoints["outbox"] = replace(endpoint, port=listener.getsockname()[1])
        yield cut_all
        listener.shutdown(socket.SHUT_RDWR)
    cut_all()


def test_a_target_that_was_cut_before_the_commit_gets_its_rows_once(export, steps, outbox, cut):
    export("id\n1\n", "a.csv", job=steps.prepare(prepare_commit=cut))
    assert (outbox / "a.csv").read_text().split() == ["id", "1"]
    assert "signed in again" in steps.log


def test_an_open_file_is_read_on_unless_it_has_changed(steps, outbox, cut):
    (outbox / "a").write_bytes(content := os.urandom(2_000_000))
    with connect(steps.endpoints["outbox"]) as store, store.open("a") as stream:
        assert stream.read(10) == content[:10]
        cut()
        assert stream.read(400_000) == content[10:400_010]
        cut()
        (outbox / "a").write_bytes(content + b"more")
        with pytest.raises(StepError, match="changed while"):
            stream.read()


def test_a_stopped_step_does_not_sign_in_again(steps, outbox, cut):
    with connect(steps.endpoints["outbox"]) as store:
        assert store.stat("a") is None
        store.monitor.stop()
        cut()
        with pytest.raises(StepError, match="no answer"):
            store.stat("a")


def test_a_cut_as_a_read_begins_fails_no_thread(steps, outbox, cut, monkeypatch):
    def stat_and_cut(file):
        found = stat(file)
        monkeypatch.setattr(paramiko.SFTPFile, "stat", stat)
        cut()
        wait_for(lambda: file.sftp.get_channel().closed)
        return found

    stat, failures, threads = paramiko.SFTPFile.stat, [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", failures.append)
    (outbox / "a").write_bytes(content := os.urandom(1_000_000))
    with connect(steps.endpoints["outbox"]) as store, store.open("a") as stream:
        monkeypatch.setattr(paramiko.SFTPFile, "stat", stat_and_cut)
        assert stream.read() == content
    cut()

    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert failures == []
    assert any("signed in again" in message.text for message in store.monitor.messages)
