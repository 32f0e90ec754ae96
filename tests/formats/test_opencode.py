import json
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import pytest
from coding_agents import check_samples
from helpers import SAMPLES, needs_samples, texts

from eventsink import Message, ToolResult, import_sessions
from eventsink.formats import format_named
from eventsink.testing import check_importer

NOW = int(time.time() * 1000) - 600_000
SCHEMA = """
    CREATE TABLE session (id PRIMARY KEY, parent_id, directory, title, version, time_created, time_updated);
    CREATE TABLE message (id PRIMARY KEY, session_id, time_created, time_updated, data);
    CREATE TABLE part (id PRIMARY KEY, message_id, session_id, time_updated, data);
"""
TOKENS = {"input": 10, "output": 5, "reasoning": 2, "cache": {"read": 100, "write": 20}, "total": 137}
START, FINISH = {"type": "step-start"}, {"type": "step-finish", "tokens": TOKENS, "cost": 0.5}


class Program:
    """This writes rows as OpenCode does. A message's number is its id and its second."""

    def __init__(self, folder, name="opencode.db"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path, self.clock = folder, folder / name, NOW
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(SCHEMA)
        self.session("s")

    def run(self, sql, *values):
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute(sql, values)

    def session(self, id_, second=0, parent=None, title="New session - 2026-01-01T00:00:00.000Z"):
        self.id = id_
        self.run("REPLACE INTO session VALUES (?, ?, '/shop', ?, '1', ?, 0)", id_, parent, title, NOW + second * 1000)

    def message(self, number, parts, done=False, **data):
        id_, created, self.clock = f"{self.id}{number:02}", NOW + number * 1000, self.clock + 1
        data["time"] = {"created": created} | ({"completed": created + 900} if done else {})
        self.run("REPLACE INTO message VALUES (?, ?, ?, ?, ?)", id_, self.id, created, self.clock, json.dumps(data))
        for n, part in enumerate(parts):
            self.run(
                "REPLACE INTO part VALUES (?, ?, ?, ?, ?)", f"{id_}.{n}", id_, self.id, self.clock, json.dumps(part)
            )

    def ask(self, number, *parts):
        self.message(number, [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts], role="user")

    def reply(self, number, *parts, done=True, **data):
        model = {"modelID": "claude-sonnet-4-5", "providerID": "anthropic", "agent": "build"}
        self.message(number, parts, done, role="assistant", **model | {"finish": "stop" if done else None} | data)

    def turn(self, number, asked, answered):
        self.ask(number, asked)
        self.reply(number + 1, START, text(answered), FINISH)


def text(words, ended=True):
    return {"type": "text", "text": words, "time": {"start": NOW} | ({"end": NOW + 2100} if ended else {})}


def tool(id_, status, **state):
    arguments = {} if status == "pending" else {"command": "ls"}
    return {"type": "tool", "tool": "bash", "callID": id_, "state": {"status": status, "input": arguments} | state}


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path / "data")


def imported(store, program, id_="s"):
    assert import_sessions(store, program.folder).ok
    return store.session(id_)


@needs_samples
@pytest.mark.parametrize(("name", "unrecorded"), [("opencode", 7), ("kilo", 5)])
def test_real_files_match_the_ledger(store, tmp_path, name, unrecorded):
    home = SAMPLES / "coding-agents" / name / "home"
    earlier = shutil.copytree(home, tmp_path / "earlier", copy_function=shutil.copyfile)
    with closing(sqlite3.connect(next(earlier.rglob("*.db")))) as db, db:
        db.execute("DELETE FROM message WHERE id IN (SELECT max(id) FROM message GROUP BY session_id)")

    sessions = check_samples(store, name, earlier=earlier)

    found = {meta.id: (meta.program, meta.parent_session_id) for meta in store.sessions()}
    assert found == {id_: (name, each.get("parent")) for id_, each in sessions.items()}
    assert sum(each.requests for each in store.costs().unpriced if each.cause == "not_recorded") == unrecorded


def test_a_reply_that_is_imported_at_each_step_ends_up_as_if_imported_once(store, program, tmp_path):
    a, b = tool("a", "completed", output="A"), tool("b", "completed", output="B", metadata={"exit": 1})
    steps = [
        lambda: program.ask(1, "look"),
        lambda: program.ask(1, "look", "here"),
        lambda: program.reply(2, START, text("Let", ended=False), done=False),
        lambda: program.reply(2, START, text("Let me"), tool("a", "pending"), done=False),
        lambda: program.reply(2, START, text("Let me"), tool("a", "running"), b, done=False),
        lambda: program.ask(3, "queued"),
        lambda: program.reply(2, START, text("Let me"), a, b, FINISH, finish="tool-calls"),
        lambda: program.reply(4, START, text("Done"), FINISH),
        lambda: program.session("s", title="A look"),
    ]
    for number, step in enumerate(steps):
        step()
        assert import_sessions(store, program.folder).ok
        if number == 4:
            meta = store.session("s").meta
            assert (meta.status, meta.cost.lower_bound_requests) == ("active", 1)
            shutil.copytree(program.folder, tmp_path / "earlier")

    session = store.session("s")
    assert texts(session.context()) == ["look\nhere", "Let me", "", "", "A", "B", "queued", "Done"]
    assert [call.arguments for m in session.events(types=Message) for call in m.tool_calls] == [{"command": "ls"}] * 2
    assert [each.is_error for each in session.events(types=ToolResult)] == [False, True]
    assert (session.meta.name, session.meta.status, session.meta.cost.lower_bound_requests) == (
        "A look",
        "completed",
        1,
    )
    totals = {"requests": 3, "input_tokens": 20, "output_tokens": 14, "cache_write_tokens": 40}
    assert {name: getattr(session.meta.cost, name) for name in totals} == totals
    check_importer(format_named("opencode"), program.folder, {"s": totals}, earlier=tmp_path / "earlier")


def test_what_a_killed_program_left_is_read_once_the_session_is_idle(store, program, monkeypatch):
    program.ask(1, "go")
    program.reply(2, START, tool("a", "completed", output="A"), text("Half", ended=False), done=False)
    assert texts(imported(store, program).context()) == ["go", ""]

    monkeypatch.setattr("eventsink.formats.common.idle.IDLE_AFTER", timedelta(0))

    meta = (session := imported(store, program)).meta
    assert (texts(session.context()), meta.status) == (["go", "", "Half", "A"], "interrupted")
    assert (meta.cost.requests, meta.cost.lower_bound_requests) == (1, 1)


def test_a_compaction_keeps_its_tail_and_an_undo_leaves_only_the_context(store, program):
    program.turn(1, "one", "two")
    program.turn(3, "three", "four")
    program.ask(5, {"type": "compaction", "tail_start_id": "s03"})
    program.reply(6, START, text("summary"), FINISH, summary=True)
    program.turn(7, "wrong", "worse")
    assert texts(imported(store, program).context()) == ["summary", "three", "four", "wrong", "worse"]

    program.run("DELETE FROM message WHERE id >= 's07'")
    program.turn(9, "right", "better")

    session = imported(store, program)
    assert texts(session.context()) == ["summary", "three", "four", "right", "better"]
    assert session.meta.cost.requests == 5


def test_a_fork_pays_only_for_its_own_and_simultaneous_subagents_each_pay(store, program):
    program.turn(1, "one", "two")
    program.session("fork", second=5, title="Renamed")
    program.turn(1, "one", "two")
    program.turn(6, "three", "four")
    for id_ in "ab":
        program.session(id_, second=2, parent="s", title="Review (@build subagent)")
        program.turn(3, "review", f"fine, says {id_}")

    child = imported(store, program, "a")

    found = {meta.id: (meta.parent_session_id, meta.cost.requests) for meta in store.sessions()}
    assert found == {"s": (None, 1), "fork": ("s", 1), "a": ("s", 1), "b": ("s", 1)}
    assert (child.context()[-1].agent, store.costs().inherited.requests) == ("build", 0)


def test_shell_commands_images_and_errors_read_as_they_happened(store, program):
    program.ask(1, {"type": "text", "text": "The following tool was executed by the user", "synthetic": True})
    program.reply(2, tool("a", "completed", output="cart.py"), finish=None)
    program.ask(3, "see", {"type": "file", "mime": "image/png", "url": "data:image/png;base64,AAAA"})
    program.reply(4, finish=None, error={"name": "APIError", "data": {"message": "Overloaded"}})

    context = (session := imported(store, program)).context()

    assert [bool(each.synthetic) for each in context] == [False, True, False, True]
    assert (texts(context), context[2].content[1].data) == (["!ls", "cart.py", "see", "Overloaded"], "AAAA")
    assert (session.meta.status, session.meta.cost.requests) == ("failed", 0)


def test_each_step_counts_with_its_own_cost_and_reasoning_counts_once(store, program):
    older = FINISH | {"tokens": TOKENS | {"total": 135}}
    program.ask(1, "go")
    program.reply(2, START, text("a"), FINISH, START, text("b"), older, tokens=TOKENS, cost=9, modelID="private")

    cost = imported(store, program).meta.cost

    assert (cost.requests, cost.output_tokens, cost.cost_usd) == (2, 12, Decimal(1))


@pytest.mark.parametrize("data", ["{", "[]", None, "{}", '{"type": "text"}', '{"type": "tool", "state": 1}'])
def test_a_bad_row_is_reported_and_the_rest_is_read(store, program, data):
    program.turn(1, "one", "two")
    program.run("UPDATE part SET data = ? WHERE id = 's02.1'", data)

    report = import_sessions(store, program.folder)

    assert (len(report.bad_lines), store.session("s").meta.cost.output_tokens) == (1, 7)


def test_each_program_s_databases_are_found_in_their_usual_places(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("KILO_DB", str(tmp_path / "moved.db"))
    places = {"a": "opencode/opencode.db", "b": "opencode/opencode-beta.db", "c": "kilo/kilo.db", "d": "moved.db"}
    for id_, place in places.items():
        program = Program((tmp_path / place).parent, (tmp_path / place).name)
        program.session(id_)
        program.turn(1, "hello", id_)
    program.run("CREATE TABLE kilo_board (id)")

    import_sessions(store, [], format=["opencode", "kilo"])

    assert {m.id: m.program for m in store.sessions()} == {"a": "opencode", "b": "opencode", "c": "kilo", "d": "kilo"}
