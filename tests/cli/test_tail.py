import json
import signal
import subprocess
import threading
from datetime import UTC, datetime, timedelta

import forking
import pytest
from helpers import assistant, calling, log_path, user

import eventsink as es
from eventsink.render.terminal.feed import paced

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)


def at(seconds):
    return NOON + timedelta(seconds=seconds)


@pytest.fixture
def start(root):
    """Starts the command. One that hangs is killed, which ends its output."""
    started = []

    def run(*arguments):
        command = ["-m", "eventsink", "--root", root, *map(str, arguments)]
        child = forking.Forked(command, forking.COMMAND_LINE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append((child, threading.Timer(60, child.kill)))
        started[-1][1].start()
        return child

    yield run
    for child, timer in started:
        timer.cancel()
        with child:
            child.kill()


def read_until(child, wanted):
    output = ""
    while wanted not in output:
        line = child.stdout.readline()
        assert line, output + child.stderr.read()
        output += line
    return output


def test_pauses_follow_the_records_and_are_capped(store, emit):
    emit("s", es.SessionStarted(ts=at(0)), *(user(ts=at(seconds)) for seconds in (1, 3600, 3599, 3599.5)))

    assert [pause for pause, _ in paced(store.session("s").records(), 2, 3)] == [0, 0.5, 1.5, 0, 0.25]


def test_replay_prints_each_record_before_waiting_for_the_next(start, emit):
    emit("s", user("early", ts=at(0)), assistant("late", ts=at(3600)))

    child = start("replay", "s", "--max-pause", 3600)
    read_until(child, "early")
    child.send_signal(signal.SIGINT)
    assert (child.stdout.read(), child.stderr.read(), child.wait()) == ("", "", 0)


def test_replay_plays_to_the_end(cli, store, emit):
    emit("s", user(ts=at(0)), calling("a", "b", ts=at(3600)), es.ToolResult(tool_call_id="a", ts=at(3601)))

    assert '✓ ok · ~1.0 s · search(q="a")' in cli("replay", "s", "--speed", 100).stdout
    assert cli("replay", "s", "--max-pause", 0, "--json").stdout == log_path(store).read_text()
    assert "--speed must be" in cli("replay", "s", "--speed", "nan", status=2).stderr


def test_tail_merges_sessions_by_time(cli, store, emit):
    for name, times in (("a", (1, 3, 5)), ("b", (2, 4)), ("c", (0,))):
        emit(name, es.SessionStarted(ts=at(0)), *(user(f"{name}{each}", ts=at(each)) for each in times))

    records = map(json.loads, cli("tail", "-n", 3, "--json").stdout.splitlines())
    assert [(each["session_id"], each["content"]) for each in records] == [("a", "a3"), ("b", "b4"), ("a", "a5")]
    marks = [line.strip() for line in cli("tail", "-n", 2).stdout.splitlines() if "==>" in line or "turn" in line]
    assert marks == ["==> b <==", "── turn 2 ──", "==> a <==", "── turn 3 ──"]
    assert cli("tail", "b", "--json").stdout == log_path(store, "b").read_text()


def test_following_a_busy_session_misses_and_repeats_nothing(start, emit):
    emit("s", user())
    child, done = start("tail", "s", "-f", "-n", 3, "--json"), threading.Event()

    def write():
        while not done.wait(0.002):
            emit("s", user(), assistant())

    writer = threading.Thread(target=write)
    writer.start()
    try:
        seqs = [json.loads(child.stdout.readline())["seq"] for _ in range(200)]
    finally:
        done.set()
        writer.join()
    assert seqs == list(range(seqs[0], seqs[0] + 200))


def test_following_all_sees_old_new_and_deleted_sessions(start, store, emit):
    emit("dormant", user(), es.Usage(model="m", cost_usd=1))
    emit("s", user("ready"))
    child = start("tail", "-f", "-n", 1)
    read_until(child, "ready")

    emit("dormant", user(), es.Usage(model="m", cost_usd=2))
    assert "==> dormant <==" in read_until(child, "total $3.0000")
    emit("new", user("born"))
    assert "turn 1" in read_until(child, "born")
    store.delete("new")
    assert "new: deleted" in child.stderr.readline()
    emit("new", user("reborn"))
    assert "turn 1" in read_until(child, "reborn")
    child.send_signal(signal.SIGINT)
    assert (child.wait(), child.stderr.read()) == (0, "")


@pytest.mark.parametrize("command", [["show", "s"], ["show", "s", "--json"], ["replay", "s"], ["tail", "-f", "-n", 1]])
def test_a_closed_pipe_ends_it_quietly(start, emit, command):
    emit("s", *(user("x" * 1000) for _ in range(300)))

    child = start(*command)
    child.stdout.readline()
    child.stdout.close()
    assert (child.wait(), child.stderr.read()) == (0, "")


def test_tail_names_a_damaged_session_and_goes_on(cli, store, emit):
    emit("good", user("sound"))
    emit("s", user("first"), user("second"))
    store.close()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"first", b"fyrst"))

    done = cli("tail", status=1)
    assert "sound" in done.stdout
    assert "line 2" in done.stderr


def test_tail_of_an_empty_store_says_so_and_creates_nothing(cli, root):
    assert "No sessions" in cli("tail").stderr
    assert not root.exists()
