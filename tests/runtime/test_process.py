from contextlib import closing

import pytest

from bnlab.runtime.process import Child

SCRIPT = """
import sys, time
from bnlab.runtime.process import connect_to_parent
requests, send = connect_to_parent()
print("noise", sys.stdin.read(), flush=True)
for request in requests:
    if request == "exit":
        sys.exit(3)
    time.sleep(60 * (request == "hang"))
    send(request)
"""


@pytest.fixture
def child(tmp_path):
    (script := tmp_path / "echo.py").write_text(SCRIPT)
    with closing(Child(script)) as child:
        yield child


def test_printing_and_reading_leave_the_messages_alone(child):
    for message in {"n": 1}, bytes(1 << 20):
        child.send(message)
        assert child.receive(timeout=60) == message
    assert child.output().split() == ["noise"]


def test_an_ended_child_is_reported_by_receive(child):
    child.send("exit")
    assert child.process.wait() == 3
    child.send("too late")
    with pytest.raises(EOFError):
        child.receive()


def test_a_hung_child_times_out(child):
    child.send("hang")
    with pytest.raises(TimeoutError):
        child.receive(timeout=0.1)
    child.close()  # the fixture closes it again
    assert child.process.returncode < 0
