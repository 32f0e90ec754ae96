"""A forked process behaves as a new interpreter does."""

import os
import signal
import subprocess
from pathlib import Path

import forking
import pytest

PROBE = """
import atexit, os, sys, threading, time
print(__name__, sys.argv[1:], os.getcwd(), os.getppid(), os.environ["HOME"], sorted(os.listdir("/dev/fd")))
print(sys.path[0], sys.stdin.read())
print([(each.encoding, each.errors, each.line_buffering, each.write_through) for each in (sys.stdout, sys.stderr)])
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread", file=sys.stderr))).start()
sys.exit(3)
"""


@pytest.mark.parametrize("start", [["-c", PROBE], ["-u", "-c", PROBE], ["-m", "probe"], ["probe.py"]], ids=range(4))
def test_a_fork_sees_and_ends_as_a_new_interpreter_does(start):
    Path("probe.py").write_text(PROBE)

    forked, new = (forking.run([*start, "é"], imported, input=b"typed") for imported in (forking.LIBRARY, ()))

    assert (forked.returncode, forked.stdout, forked.stderr) == (3, new.stdout, "thread\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_fork_dies_of_a_signal(spawn, number):
    child = spawn("print('ready'); time.sleep(60)")
    child.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0.01)

    child.send_signal(number)

    assert child.wait() == -number


def test_a_setting_for_start_up_gets_a_new_interpreter():
    code = "import sys; print(sys.stdout.encoding, 'eventsink' in sys.modules)"

    done = forking.run(["-c", code], forking.LIBRARY, env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert done.stdout == "ascii False\n"
