"""An SFTP connection that is dropped while it is idle is reopened."""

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
def disconnect(steps, outbox):
    """Put a proxy before the server. Calling the result drops every connection, as a firewall does."""
    endpoint, sockets = steps.endpoints["outbox"], []

    def pump(source, target):
        with suppress(OSError):
            while chunk := source.recv(65_536):
                target.sendall(chunk)

    def serve():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", endpoint.port))
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    def drop_all():
        while sockets:
            with sockets.pop() as sock, suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        steps.endpoints["outbox"] = replace(endpoint, port=listener.getsockname()[1])
        yield drop_all
        listener.shutdown(socket.SHUT_RDWR)
    drop_all()


def test_a_target_that_disconnects_before_the_commit_gets_its_rows_once(export, steps, outbox, disconnect):
    export("id\n1\n", "a.csv", job=steps.prepare(prepare_commit=disconnect))
    assert (outbox / "a.csv").read_text().split() == ["id", "1"]
    assert "has reconnected" in steps.log


def test_a_read_resumes_after_a_disconnect_unless_the_file_has_changed(steps, outbox, disconnect):
    (outbox / "a").write_bytes(content := os.urandom(2_000_000))
    with connect(steps.endpoints["outbox"]) as store, store.open("a") as stream:
        assert stream.read(10) == content[:10]
        disconnect()
        assert stream.read(400_000) == content[10:400_010]
        disconnect()
        (outbox / "a").write_bytes(content + b"more")
        with pytest.raises(StepError, match="changed while"):
            stream.read()


def test_a_stopped_step_does_not_reconnect(steps, outbox, disconnect):
    with connect(steps.endpoints["outbox"]) as store:
        assert store.stat("a") is None
        store.monitor.stop()
        disconnect()
        with pytest.raises(StepError, match="no answer"):
            store.stat("a")


def test_a_disconnect_as_a_read_begins_fails_no_thread(steps, outbox, disconnect, monkeypatch):
    def stat_and_disconnect(file):
        found = stat(file)
        monkeypatch.setattr(paramiko.SFTPFile, "stat", stat)
        disconnect()
        wait_for(lambda: file.sftp.get_channel().closed)
        return found

    stat, failures, threads = paramiko.SFTPFile.stat, [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", failures.append)
    (outbox / "a").write_bytes(content := os.urandom(1_000_000))
    with connect(steps.endpoints["outbox"]) as store, store.open("a") as stream:
        monkeypatch.setattr(paramiko.SFTPFile, "stat", stat_and_disconnect)
        assert stream.read() == content
    disconnect()

    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert failures == []
    assert any("has reconnected" in message.text for message in store.monitor.messages)
