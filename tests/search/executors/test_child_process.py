"""The parent-child protocol, with a real child process."""

import os

import pytest

from lpsearch.search.executors.child_process import Connection

ECHO_MODULE = """
from lpsearch.search.executors.child_process import Connection

def serve():
    connection = Connection.connect_to_parent()
    messages = connection.listen_to_parent(lambda: connection.send("exiting"))
    while True:
        print("output of a library", flush=True)
        connection.send(messages.get())
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    process, connection = Connection.launch_child("echo", env=os.environ)
    with process:
        yield process, connection
        connection.close_output()


def test_messages_round_trip_although_child_prints(child):
    _, connection = child
    for message in "two\nlines", ("größe", 0), b"x" * 10**6:
        connection.send(message)
        assert connection.receive() == message


def test_child_exits_when_parent_closes_its_end(child):
    process, connection = child
    connection.close_output()
    assert list(connection) == ["exiting"]
    assert process.wait() == 0


def test_send_to_dead_child_is_dropped_and_receive_returns_none(child):
    process, connection = child
    process.kill()
    process.wait()
    connection.send("dropped")
    assert connection.receive() is None
