"""Importing Codex's rollouts."""

import json
import random
import shutil
import tracemalloc
from collections import deque
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count

import pytest
import zstandard
from helpers import SAMPLES, TESTS, jsonl, needs_samples, texts

from eventsink import (
    Approval,
    CompactionBoundary,
    Custom,
    EventStore,
    Interrupt,
    Message,
    ModelChange,
    ToolResult,
    Usage,
    import_sessions,
    redact_secrets,
)
from eventsink.events import RunningTotal, ThinkingLevelChange
from eventsink.formats import format_named
from eventsink.formats.common.reading import Candidate, SourceReader
from eventsink.projections.tool_runs import ToolRuns
from eventsink.testing import check_importer

START = datetime(2026, 12, 25, 10, tzinfo=UTC)
BIG, SMALL = "gpt-5.5", "gpt-5.4-mini"
NEW, OLD, TURNLESS = "0.177.3", "0.135.0", "0.90.0"
CODEX = format_named("codex")


class Thread:
    """Writes a rollout in the manner of one release. Each line and id takes the next tick of its home's clock."""

    def __init__(self, home, version=NEW, model=BIG, rollout_of=None, first_ordinal=0, **meta):
        self.home, self.version, self.model, self.first_ordinal = home, version, model, first_ordinal
        self.rollout_id, self.lines, self.total, self.turn_id = home.new_id(), [], [0] * 5, None
        self.id = rollout_of or self.rollout_id
        ids = f"{self.id}_{self.rollout_id}" if rollout_of else self.id
        self.path = home.path / f"sessions/{home.now():%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{ids}.jsonl"
        self.add("session_meta", id=self.id, timestamp=home.stamp(), cwd="/srv/app", cli_version=version, **meta)

    def add(self, record_type, extra=(), /, **payload):
        ordinal = {"ordinal": self.first_ordinal + len(self.lines)} if self.version == NEW else {}
        self.lines.append({"timestamp": self.home.stamp(), **ordinal, "type": record_type, "payload": payload})
        self.lines[-1].update(extra)
        return self

    def item(self, kind, **payload):
        return self.add("response_item", type=kind, **payload)

    def event(self, kind, **payload):
        return self.add("event_msg", type=kind, **payload)

    def start(self):
        if self.version != TURNLESS:
            self.turn_id = self.home.new_id()
            self.event("task_started", turn_id=self.turn_id)
        return self

    def context(self, **fields):
        return self.add("turn_context", turn_id=self.turn_id, model=self.model, **fields)

    def settings(self, **settings):
        return self.event("thread_settings_applied", thread_id=self.id, thread_settings=settings)

    def prompt(self, text):
        return self.item(**said("user", text)).event("user_message", message=text)

    def ask(self, text):
        return self.start().context().prompt(text)

    def say(self, text):
        return self.event("agent_message", message=text).item(**said("assistant", text))

    def call(self, call_id, name="exec_command"):
        return self.item("function_call", name=name, arguments='{"cmd": "ls"}', call_id=call_id)

    def output(self, call_id, output):
        return self.item("function_call_output", call_id=call_id, output=output)

    def search(self, action="search"):
        return self.item("web_search_call", status="completed", action={"type": action, "query": "tides"})

    def record(self, *counts, **fields):
        self.response_id = f"resp_{self.home.new_id()}"
        own = {"response_id": self.response_id, "thread_id": self.id, "turn_id": self.turn_id, "model": self.model}
        return self.add("token_usage_record", **own | fields, usage=usage(*counts))

    def count(self, *counts):
        self.last = usage(*counts)
        self.total = [total + added for total, added in zip(self.total, self.last.values(), strict=False)]
        return self.repeat()

    def repeat(self, last=None):
        info = {"total_token_usage": usage(*self.total), "last_token_usage": last or self.last}
        return self.event("token_count", info=info)

    def bill(self, *counts):
        return (self.record(*counts) if self.version == NEW else self).count(*counts)

    def end(self, **fields):
        return self if self.version == TURNLESS else self.event("task_complete", turn_id=self.turn_id, **fields)

    def turn(self, prompt, answer, *counts):
        return self.ask(prompt).say(answer).bill(*counts).end()

    def compact(self, *kept, **fields):
        history = [item(**said("user", text)) for text in (*kept, "Summary")]
        self.add("compacted", message="Summary", replacement_history=history, **fields)
        return self.repeat(usage(0) | {"total_tokens": 321}) if any(self.total) else self

    def switch_model(self, model, *counts):
        """Codex first compacts with the old model, and writes the new one's name."""
        earlier, self.model = self.model, model
        self.settings(model=model).start()
        self.add("response_item", {"metadata": {"compaction_output": True}}, **item(**said("assistant", "Short")))
        resume = {"previous_turn_settings": {"model": earlier}}
        return self.bill(*counts).compact(compaction_response_id=self.response_id, resume_metadata=resume).context()

    def copied(self, version=None, **meta):
        fork = Thread(self.home, version or self.version, forked_from_id=self.id, **meta)
        fork.lines += [line | {"timestamp": self.home.stamp()} for line in self.lines]
        fork.total, fork.last = self.total, self.last
        return fork

    def linked(self, lines=None, **meta):
        end, size = self.first_ordinal + len(self.lines[:lines]), len(jsonl(*self.lines[:lines]))
        base = {"thread_id": self.rollout_id, "end_ordinal_exclusive": end, "end_byte_offset": size}
        fork = Thread(self.home, first_ordinal=end, history_base=base, **meta or {"forked_from_id": self.id})
        fork.total, fork.last = self.total, self.last
        return fork

    def save(self, data=None):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(jsonl(*self.lines) if data is None else data)
        return self.path


class Home:
    def __init__(self, path):
        self.path, self.ticks = path, 0

    def now(self):
        self.ticks += 1
        return START + timedelta(milliseconds=10 * self.ticks)

    def stamp(self):
        return self.now().isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def new_id(self):
        digits = f"{round(self.now().timestamp() * 1000):012x}"
        return f"{digits[:8]}-{digits[8:]}-7000-8000-{self.ticks:012x}"


def said(role, text):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"kind": "message", "role": role, "content": [part]}


def item(kind, **fields):
    return {"type": kind, **fields}


def usage(sent, output=0, cached=0, written=0, reasoning=0):
    counts = {"input_tokens": sent, "output_tokens": output, "cached_input_tokens": cached}
    counts |= {"cache_write_input_tokens": written, "reasoning_output_tokens": reasoning}
    return counts | {"total_tokens": sent + output}


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "codex")


@pytest.fixture
def imported(store):
    """Saves the threads, imports them, and gives the last one's session."""

    def run(*threads):
        report = import_sessions(store, [thread.save() for thread in threads])
        assert (report.bad_lines, report.failed) == ([], [])
        return store.session(threads[-1].id)

    return run


def charges(session, *, inherited=False):
    used = session.events(types=Usage)
    return [(each.prompt_tokens, each.output_tokens) for each in used if bool(each.inherited) == inherited]


def natives(session):
    return [event.native for event in session.events() if event.native is not None]


def results(session):
    return {result.tool_call_id: result for result in session.events(types=ToolResult)}


# Transcripts


def test_a_conversation_is_replayed_once_and_every_line_is_kept(home, imported):
    thread = Thread(home, git={"branch": "main"}).start()
    thread.item(**said("developer", "Be brief.")).item(**said("user", "<environment_context>x</environment_context>"))
    thread.context(effort="high").prompt("List the files.").add("world_state", full=True)
    thought = {"summary": [{"text": "Easy."}, {"text": "Go."}], "content": None, "encrypted_content": "gAAA"}
    thread.item("reasoning", id="rs_" + "a" * 40, **thought).call("c1").record(900, 40, 500, 100, 30)
    thread.output("c1", "a.txt").count(900, 40, 500, 100, 30).say("One file.").bill(1000, 5).end()

    session = imported(thread)

    rules, environment, prompt, thinking, call, result, answer = session.context()
    assert [rules.synthetic, environment.synthetic, prompt.synthetic] == [True, True, None]
    assert (thinking.content[0].thinking, thinking.content[0].signature) == ("Easy.\n\nGo.", "gAAA")
    assert (call.tool_calls[0].arguments, result.call_message_uuid) == ({"cmd": "ls"}, call.uuid)
    assert (answer.text, answer.model, thinking.uuid) == ("One file.", BIG, "rs_" + "a" * 40)
    assert natives(session) == thread.lines
    assert all(e.ts == datetime.fromisoformat(e.native["timestamp"]) for e in session.context())
    assert {event.native_format for event in session.events() if event.native} == {"codex"}
    assert "codex.world_state" in [event.name for event in session.events(types=Custom)]
    assert [change.to_level for change in session.events(types=ThinkingLevelChange)] == ["high"]

    meta, first = session.meta, session.events(types=Usage)[0]
    assert (meta.workspace, meta.model, meta.provider, meta.status) == ("/srv/app", BIG, "openai", "completed")
    assert (meta.first_prompt, meta.metadata["codex"]["git_branch"]) == ("List the files.", "main")
    assert (first.input_tokens, first.cache_read_tokens, first.cache_write_tokens) == (300, 500, 100)
    assert (first.reasoning_tokens, first.message_uuid, first.ts) == (30, thinking.uuid, thinking.ts)
    assert first.uuid == f"response:{first.request_id}"


@pytest.mark.parametrize(
    ("text", "kinds", "is_prompt"),
    [
        ("# AGENTS.md instructions for /srv/app\n", None, False),
        ("<user_instructions>x</user_instructions>", None, False),
        ("<subagent_notification>x</subagent_notification>", ["unknown"], False),
        ("Something new that Codex adds", ["plugins.advice"], False),
        ("<task>Fix it</task>", None, True),
        ("<environment_context> means what?", ["user.text"], True),
    ],
)
def test_injected_context_is_no_prompt(home, imported, text, kinds, is_prompt):
    labels = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": kinds}}
    session = imported(Thread(home).start().item(**said("user", text), **labels).say("Hello"))

    assert session.meta.first_prompt == (text if is_prompt else None)


def test_every_kind_of_item(home, imported):
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    thread = Thread(home).ask("Go.").item("message", role="user", content=[picture, {"type": "input_audio"}])
    thread.item("custom_tool_call", call_id="patch", name="apply_patch", input="*** Begin Patch")
    thread.item("custom_tool_call_output", call_id="patch", output="Done")
    thread.item("local_shell_call", call_id="sh", action={"command": ["ls"]}).output("sh", [picture])
    thread.item("function_call", call_id="mcp", namespace="mcp__docs", name="find", arguments="{broken")
    thread.output("mcp", {"content": "No", "success": False})
    thread.item("tool_search_call", call_id=None, arguments={"query": "x"}).item("tool_search_output", tools=[])
    thread.search().item("image_generation_call", id="ig_1", revised_prompt="A cat", result="BBBB")
    thread.item("agent_message", author="/root/a", content=[{"type": "input_text", "text": "Found it"}])
    thread.add("inter_agent_communication", author="/root/b", content="Me too").item("ghost_snapshot")

    session = imported(thread)

    calls = [call for message in session.events(types=Message) for call in message.tool_calls]
    assert [(call.name, call.arguments) for call in calls] == [
        ("apply_patch", "*** Begin Patch"),
        ("local_shell", {"command": ["ls"]}),
        ("mcp__docs__find", "{broken"),
        ("tool_search", {"query": "x"}),
        ("web_search", {"type": "search", "query": "tides"}),
        ("image_generation", "A cat"),
    ]
    answers = results(session)
    assert [answers[call.id].is_error for call in calls] == [False, False, True, False, False, False]
    assert (answers["sh"].content[0].data, answers["ig_1"].content[0].data) == ("AAAA", "BBBB")
    assert [block.type for block in session.context()[1].content] == ["image", "extension"]
    assert [(letter.text, letter.synthetic) for letter in session.context()[-2:]] == [
        ("Found it", True),
        ("Me too", True),
    ]
    assert natives(session) == thread.lines


@pytest.mark.parametrize(
    ("output", "status", "seconds"),
    [
        ("Chunk ID: 1\nWall time: 1.5000 seconds\nProcess exited with code 2\nOutput:\n", "error", 1.5),
        ("Exit code: 0\nWall time: 3 seconds\nOutput:\nExit code: 1\n", "ok", 3),
        ("Chunk ID: 1\nWall time: 9.0 seconds\nProcess running with session ID 7\nOutput:\nExit code: 1", "ok", 9),
        ('{"output":"no","metadata":{"exit_code":1,"duration_seconds":0.2}}', "error", 0.2),
        ("The log says: rejected by user\nExit code: 1", "ok", None),
        ("apply_patch verification failed: no such file", "error", None),
        ("aborted", "interrupted", None),
        ("Wall time: 2.5 seconds\naborted by user", "interrupted", 2.5),
        ("exec command rejected by user", "rejected", None),
    ],
)
def test_a_results_words_tell_how_it_went(home, imported, output, status, seconds):
    session = imported(Thread(home, OLD).ask("Go.").call("c").output("c", output))

    result = results(session)["c"]
    assert (result.text, result.is_error) == ("no" if output.startswith("{") else output, status != "ok")
    duration = result.audit.duration
    assert (result.audit.exit_status, duration and duration.total_seconds()) == (status, seconds)
    assert [(a.decision, a.by) for a in session.events(types=Approval)] == [("rejected", "user")] * (
        status == "rejected"
    )


def test_display_events_give_status_timing_and_approvals(home, imported):
    thread = Thread(home).ask("Go.").call("a").call("b").call("c")
    times = {"started_at_ms": 1_798_192_800_000, "completed_at_ms": 1_798_192_800_250}
    thread.event("guardian_assessment", id="r1", target_item_id="a", status="in_progress")
    thread.event("guardian_assessment", id="r1", target_item_id="a", status="approved")
    thread.event(
        "item_completed",
        item={"id": "a", "status": "failed", "exit_code": 3, "duration": {"secs": 0, "nanos": 7}},
        **times,
    )
    thread.event("mcp_tool_call_end", call_id="b", result={"Err": "down"}, duration={"secs": 2, "nanos": 5_000_000})
    thread.event("guardian_assessment", id="r2", target_item_id="c", status="denied", rationale="Risky")

    session = imported(thread.output("a", "").output("b", "").output("c", ""))

    a, b, c = (result.audit for result in results(session).values())
    assert (a.exit_status, a.error, a.started_at, a.duration.total_seconds()) == ("error", "exit code 3", START, 0.25)
    assert (b.exit_status, b.duration.total_seconds(), c.exit_status) == ("error", 2.005, "rejected")
    approvals = [(each.tool_call_id, each.decision, each.by, each.reason) for each in session.events(types=Approval)]
    assert approvals == [("a", "approved", "guardian", None), ("c", "rejected", "guardian", "Risky")]


def test_interruptions_and_status(home, imported):
    home.ticks = (datetime.now(UTC) - START) // timedelta(milliseconds=10)
    thread = Thread(home).ask("Go.").event("turn_aborted", reason="interrupted")
    session = imported(thread)
    assert (session.meta.status, session.pending_interrupt().reason) == ("interrupted", "interrupted")

    imported(thread.ask("Again.").call("killed"))
    assert (session.meta.status, session.pending_interrupt()) == ("active", None)

    imported(thread.ask("Well?").end(error={"message": "quota"}))
    assert (session.meta.status, session.pending_interrupt(), len(session.events(types=Interrupt))) == (
        "failed",
        None,
        2,
    )
    assert [call.tool_call_id for call in session.orphaned_tool_calls()] == ["killed"]

    imported(thread.turn("Now?", "Yes.", 10).event("thread_name_updated", thread_name="Slow job"))
    assert (session.meta.status, session.meta.name) == ("completed", "Slow job")


def test_after_compaction_the_context_is_the_replacement_history(home, imported):
    thread = Thread(home, OLD).turn("One", "1", 100).turn("Two", "2", 200).start()
    history = [said("user", "One"), said("developer", "Rules"), said("user", "Two")]
    history += [{"kind": "compaction", "encrypted_content": "gAAA"}]
    thread.add("compacted", message="", replacement_history=[item(**each) for each in history])

    session = imported(thread.context().prompt("Three"))

    context, (boundary,) = session.context(), session.events(types=CompactionBoundary)
    assert texts(context) == ["One", "Rules", "Two", "", "Three"]
    assert (boundary.summary_uuid, boundary.kept_uuids) == (context[3].uuid, [context[0].uuid, context[2].uuid])
    assert boundary.tokens_before == 200
    assert texts(session.events(types=Message)).count("One") == 1


def test_an_old_compaction_keeps_the_prompts_and_a_rollback_drops_turns(home, imported):
    thread = Thread(home, OLD).turn("One", "1", 100).add("compacted", message="Summary")
    thread.turn("Two", "2", 200).turn("Three", "3", 300).turn("Four", "4", 400).event("thread_rolled_back", num_turns=2)

    session = imported(thread)

    assert texts(session.context()) == ["One", "Summary", "Two", "2"]
    assert session.meta.cost.input_tokens == 1000


def test_the_first_layout_has_no_wrappers_or_times(tmp_path, store):
    header = {"id": "first", "timestamp": "2025-08-01T10:00:00.000Z", "instructions": None}
    again = [item(**said("user", "Hi")), {"record_type": "state"}, item(**said("assistant", "Hello"))]
    (tmp_path / "old.jsonl").write_bytes(jsonl(header, *again, *again))

    assert import_sessions(store, tmp_path / "old.jsonl").ok
    session = store.session("first")
    assert (texts(session.context()), session.meta.status) == (["Hi", "Hello"] * 2, "completed")
    assert session.meta.updated_at == datetime(2025, 8, 1, 10, tzinfo=UTC)


def test_a_file_that_codex_has_migrated_adds_no_message_or_charge(home, imported):
    thread = Thread(home, TURNLESS).turn("One", "1", 100).turn("Two", "2", 100)
    imported(thread)
    kept = [line for line in thread.lines if line["payload"].get("type") not in ("user_message", "agent_message")]
    thread.lines = [line | {"ordinal": number} for number, line in enumerate(kept)]
    thread.lines[2]["payload"]["phase"] = None
    thread.lines.insert(
        1, thread.lines[1] | {"type": "event_msg", "payload": item("task_started", turn_id="rollout-1")}
    )

    session = imported(thread)

    assert (texts(session.context()), charges(session)) == (["One", "1", "Two", "2"], [(100, 0)] * 2)


# Usage


def test_counts_follow_the_running_total(home, imported):
    thread = Thread(home, OLD).ask("Go.").event("token_count", info=None)
    thread.say("a").count(100, 10).repeat().say("b").count(100, 10).compact().repeat()
    thread.total = [0] * 5  # a full window, then a resume: the total starts again
    thread.repeat(usage(0) | {"total_tokens": 272000}).say("c").count(100, 10)

    assert charges(imported(thread)) == [(100, 10)] * 3


def test_records_are_preferred_and_formats_may_mix(home, imported):
    thread = Thread(home, OLD).turn("Before the upgrade", "a", 100, 1)
    thread.version = NEW
    thread.turn("After", "b", 100, 1).ask("Killed").call("c").record(200, 2)
    thread.ask("Aborted, and counted late").call("d").record(300, 3).event("turn_aborted").start().count(300, 3)
    thread.context().record(400, 4)
    thread.lines.append(thread.lines[-1])
    thread.compact(compaction_response_id=thread.response_id, latest_token_usage_record=thread.lines[-1]["payload"])
    thread.say("e").bill(500, 5).end().version = OLD

    session = imported(thread.turn("After a downgrade", "f", 500, 5))

    assert charges(session) == [(100, 1), (100, 1), (200, 2), (300, 3), (400, 4), (500, 5), (500, 5)]
    assert (natives(session), session.events(types=RunningTotal)) == (thread.lines, [])


@pytest.mark.parametrize("reused", ["resp_1", "resp_" + "0" * 40, ""])
def test_a_gateway_may_reuse_ids(home, imported, reused):
    thread = Thread(home).ask("Go.")
    for total in (100, 200):
        thread.item(**said("assistant", "Same"), id=reused).record(100, response_id=reused, thread_token_usage=total)

    session = imported(thread)

    assert (charges(session), texts(session.context())) == ([(100, 0)] * 2, ["Go.", "Same", "Same"])


def test_a_compaction_on_a_model_switch_is_charged_to_the_old_model(home, imported):
    thread = Thread(home).turn("One", "1", 100).switch_model(SMALL, 200).prompt("Two").say("2").bill(300)
    thread.say("Rerouted").record(400, model="gpt-5.4")

    session = imported(thread)

    assert [each.model for each in session.events(types=Usage)] == [BIG, BIG, SMALL, "gpt-5.4"]
    assert [(change.from_model, change.to_model) for change in session.events(types=ModelChange)] == [(BIG, SMALL)]
    assert session.meta.model == SMALL


def test_the_tier_is_the_one_requested_or_said_to_be_unknown(home, imported):
    thread = Thread(home).turn("a", "a", 1000).settings(service_tier="priority").turn("b", "b", 1000)

    unknown, priority, standard = imported(thread.settings().turn("c", "c", 1000)).events(types=Usage)

    assert (unknown.tier, priority.tier, standard.tier) == (None, "priority", None)
    assert ("tier unknown" in unknown.note, priority.note, standard.note) == (True, None, None)
    assert priority.cost_usd == standard.cost_usd * Decimal("2.5") == unknown.cost_usd * Decimal("2.5")


def test_searches_are_charged_to_their_response(home, imported):
    thread = Thread(home).ask("Go.").search().search("open_page").search().say("a").bill(100).say("b").bill(200)
    used = imported(thread.search().event("turn_aborted")).events(types=Usage)
    assert [(each.input_tokens, each.web_searches, each.lower_bound) for each in used] == [
        (100, 2, None),
        (200, 0, None),
        (0, 1, True),
    ]

    early = Thread(home, TURNLESS).ask("Go.").count(100).search().call("c").output("c", "")
    early.context().count(200).search().search().item(**said("assistant", "Done"))
    assert [each.web_searches for each in imported(early).events(types=Usage)] == [1, 2]


def test_spend_that_only_the_running_total_shows_is_marked(home, imported):
    thread = Thread(home, OLD).ask("Go.").say("a").count(100, 10).say("b").count(200, 20)
    del thread.lines[-1]

    session = imported(thread.say("c").count(300, 30))

    (total,) = session.events(types=RunningTotal)
    assert (session.meta.cost.input_tokens, total.by_model[BIG].input_tokens) == (400, 600)


def snapshots(home, script, version=OLD):
    """Writes `total/last` as a count, `say` as an answer, `turn` as a prompt and `rN` as a record."""
    thread = Thread(home, version).ask("Go.")
    for step in script.split():
        if "/" in step:
            total, last = (usage(int(each)) for each in step.split("/"))
            thread.event("token_count", info={"total_token_usage": total, "last_token_usage": last})
        elif step == "turn":
            thread.end().ask("More.")
        else:
            thread.say("Hm") if step == "say" else thread.record(int(step[1:]))
    return thread.end()


STALE, INTERLEAVED = "say 10/10 say 22/12 10/10 22/12 say 37/15", "say 100/100 say 210/110 say 1/1 say 330/120 say 3/2"


@pytest.mark.parametrize(
    ("script", "counted", "missing"),
    [
        (STALE, [10, 12, 15], 0),
        ("say 10/10 say 22/12 say 10/10 37/15", [10, 12, 15], 0),
        ("say 10/10 say 22/12 turn 10/10 say 22/12 37/15", [10, 12, 15], 0),
        ("say 10/10 say 22/12 turn say 10/10 37/15", [10, 12, 15], 0),
        ("say 10/10 say 22/12 0/0 22/12 say 37/15", [10, 12, 15], 0),
        ("say 10/10 say 22/12 turn say 10/10 say 22/12", [10, 12, 10, 12], 0),
        ("say say 22/12 10/10 say 37/15", [12, 10, 15], 0),
        (INTERLEAVED, [100, 110, 1, 120, 2], 0),
        ("say 100/100 say 1/1 100/100 1/1 say 210/110 1/1 say 3/2", [100, 1, 110, 2], 0),
        ("say 100/100 say 1/1 say 330/120", [100, 1, 120], 110),
        ("say r10 10/10 say r12 22/12 10/10 22/12", [10, 12], 0),
        ("say r10 say r12 22/12 10/10", [10, 12], 0),
        ("say r10 10/10 say r12 22/12 say r10 10/10 32/10", [10, 12, 10], 0),
    ],
)
def test_repeated_stale_and_interleaved_totals(home, imported, store, script, counted, missing):
    session = imported(thread := snapshots(home, script))

    assert [sent for sent, _ in charges(session)] == counted
    assert sum(each.input_tokens for each in store.costs().unitemised) == missing
    assert natives(session) == thread.lines


# Sessions that people recognise

IDE = "# Context from my IDE setup:\n\n## Active file: a.py\n\n## My request for Codex:\nFix the tests\n"
SHELL = "<user_shell_command>\n<command>\ngit status\n</command>\n<result>\nclean\n</result>\n</user_shell_command>"


def killed_in_an_ide(home):
    thread = Thread(home, OLD, git={"branch": "fix"}).ask(IDE).item(**said("user", SHELL))
    thread.item("function_call", name="shell", arguments='{"command": ["bash", "-lc", "ls -a"]}', call_id="a")
    thread.output("a", '{"output":"one\\ntwo","metadata":{"exit_code":0,"duration_seconds":3}}').call("b")
    home.ticks += 400_000
    return thread.output("b", "Done").count(100)


def check_recognisable(store, cli, thread):
    meta = store.session(thread.id).meta
    assert (meta.name, meta.status, meta.program) == ("Fix the tests", "interrupted", "codex")
    assert (meta.metadata["branch"], meta.metadata["codex"]["git_branch"]) == ("fix", "fix")
    shown = cli("show", thread.id, "--full").stdout
    assert [each for each in ("! git status", '"ls -a"', "two") if each not in shown] == []
    assert [each for each in ("IDE setup", "<command>", "-lc", "exit_code") if each in shown] == []
    calls = json.loads(cli("tools", thread.id, "--calls", "--json").stdout)
    assert [call["duration_estimated"] for call in calls] == [False, True]
    runs = ToolRuns()
    changed = [run for record in store.session(thread.id).records() for run in runs.apply(record.fields, 0)]
    assert {run.id: run.working_time for run in changed} == {"a": timedelta(seconds=3), "b": None}


def test_a_session_is_shown_in_the_persons_words(home, imported, store, cli):
    session = imported(thread := killed_in_an_ide(home))

    check_recognisable(store, cli, thread)
    assert texts(session.context())[:4] == ["Fix the tests", "! git status\n\nclean", "", "one\ntwo"]
    assert natives(session) == thread.lines


def test_markup_beside_a_prompt_is_not_its_name(home, imported):
    parts = ["<environment_context>x</environment_context>", "<image name=[Image #1]>", "</image>", "Look"]
    content = [{"type": "input_text", "text": text} for text in parts]

    assert imported(Thread(home).start().item("message", role="user", content=content)).meta.name == "Look"


def test_a_name_is_one_line_and_holds_no_part_of_a_secret(home, store):
    thread = Thread(home).ask("word\n" * 9 + "ghp_" + "a1" * 20)
    import_sessions(store, thread.save(), redact=redact_secrets)

    assert store.session(thread.id).meta.name == " ".join(["word"] * 9)


def test_the_index_names_a_thread_and_renames_it(home, imported, store):
    thread, entries = Thread(home).turn("One", "1", 100), []
    updated_at = imported(thread).meta.updated_at
    for name in ("Plan", "Build", "Plan"):
        entries.append({"id": thread.id, "thread_name": name, "updated_at": home.stamp()})
        (home.path / "session_index.jsonl").write_bytes(jsonl(*entries, {"id": "other", "thread_name": "No"}))
        import_sessions(store, home.path)

        assert [(meta.name, meta.updated_at) for meta in store.sessions()] == [(name, updated_at)]


def test_a_rollout_with_only_bookkeeping_is_no_session(home, store):
    used = Thread(home).turn("One", "1", 100)
    opened = Thread(home).item(**said("user", "<environment_context>x</environment_context>")).context()

    assert import_sessions(store, [used.save(), opened.save()]).imported == [used.id] == [store.resolve("last")]


@pytest.mark.parametrize(("policy", "seconds"), [("on-request", 3), ("never", 4000)])
def test_a_wait_for_approval_is_not_running_time(home, imported, policy, seconds):
    thread = Thread(home).ask("Go.").context(approval_policy=policy).call("a")
    times = {"started_at_ms": 1_798_192_800_000, "completed_at_ms": 1_798_196_800_000}
    thread.event("item_completed", item={"id": "a", "duration": {"secs": 3, "nanos": 0}}, **times).output("a", "")

    assert results(imported(thread))["a"].audit.duration.total_seconds() == seconds


def released_threads(home):
    """These are the rollouts from which release 4469e5f made `released-codex`."""
    return snapshots(home, STALE), snapshots(home, INTERLEAVED), killed_in_an_ide(home)


def test_an_archive_of_the_first_release_is_corrected(home, store, cli):
    shutil.copytree(TESTS / "formats/released-codex", store.root / "sessions")
    threads = stale, _, killed = released_threads(home)
    assert (store.session(stale.id).meta.cost.input_tokens, bool(store.costs().unitemised)) == (59, True)
    stale.save(jsonl(*stale.lines[:-3]))
    import_sessions(store, stale.path)
    assert store.session(stale.id).meta.cost.input_tokens == 59

    import_sessions(store, [thread.save() for thread in threads])

    costs = [store.session(thread.id).meta.cost for thread in threads]
    assert [(cost.requests, cost.input_tokens) for cost in costs] == [(3, 37), (5, 333), (1, 100)]
    assert not store.costs().unitemised
    assert [natives(store.session(thread.id)) for thread in threads] == [thread.lines for thread in threads]
    check_recognisable(store, cli, killed)
    shutil.rmtree(store.root / "cache")
    assert import_sessions(store, home.path).events == 0


@pytest.mark.parametrize("version", [NEW, OLD, TURNLESS])
def test_it_keeps_the_rules_of_importers(home, version):
    threads = [*family(home, version), *released_threads(home)]
    for thread in threads:
        thread.save()

    check_importer(CODEX, home.path, {each.id: {} for each in threads} | {threads[2].id: {"input_tokens": 37}})


# Forks and subagents


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_copied_history_is_inherited_without_the_parents_file(home, imported, version):
    parent = Thread(home, version).turn("One", "1", 100, 1).turn("Two", "2", 200, 2)
    fork = parent.copied().start().repeat().context().prompt("Three").say("3").bill(200, 2).end()

    session = imported(fork)

    assert (charges(session), charges(session, inherited=True)) == ([(200, 2)], [(100, 1), (200, 2)])
    assert [bool(message.inherited) for message in session.context()] == [True] * 4 + [False] * 2
    assert (session.meta.parent_session_id, session.meta.cost.input_tokens) == (parent.id, 200)
    copies = [each.uuid for each in session.events(types=Usage) if each.inherited]
    assert copies == [each.uuid for each in imported(parent).events(types=Usage)]


def test_without_turn_ids_the_parents_file_tells_what_is_copied(home, imported, tmp_path):
    parent = Thread(home, TURNLESS).turn("One", "1", 100, 1)
    fork, upgraded = parent.copied().turn("Two", "2", 200, 2), parent.copied(OLD).turn("Two", "2", 300, 3)

    assert charges(imported(upgraded)) == [(300, 3)]
    with_no_parent = EventStore(tmp_path / "other")
    import_sessions(with_no_parent, fork.save())
    assert all("may be the parent's" in each.note for each in with_no_parent.session(fork.id).events(types=Usage))

    session = imported(parent, fork)
    assert (charges(session), charges(session, inherited=True)) == ([(200, 2)], [(100, 1)])
    assert [bool(message.inherited) for message in session.context()] == [True, True, False, False]
    assert session.events(types=Usage)[0].uuid == imported(parent).events(types=Usage)[0].uuid


def test_a_subagent_names_its_parent_and_itself(home, imported):
    parent = Thread(home).ask("Delegate.").call("c").bill(100)
    spawn = {"subagent": {"thread_spawn": {"parent_thread_id": parent.id, "agent_nickname": "Ada"}}}
    heir = parent.copied(source=spawn, session_id=parent.id).turn("Count.", "3", 200)
    fresh = Thread(home, source={"subagent": "review"}, session_id=parent.id).turn("Review.", "Fine", 300)

    for thread, name, tokens in ((heir, "Ada", 200), (fresh, "review", 300)):
        session = imported(thread)
        meta = session.meta
        assert (meta.parent_session_id, meta.name, meta.cost.input_tokens) == (parent.id, name, tokens)
        assert {each.agent for each in session.events(types=(Usage, Message)) if not each.inherited} == {name}
        assert (meta.status, session.events(types=Interrupt)) == ("completed", [])


def test_a_clock_that_went_back_does_not_make_a_turn_inherited(home, imported):
    thread = Thread(home, OLD)
    home.ticks -= 1000

    assert charges(imported(thread.turn("One", "1", 100))) == [(100, 0)]


@pytest.mark.parametrize("folder", ["sessions/2026/12/25", "sessions/2024/01/01", "archived_sessions"])
def test_a_linked_fork_takes_its_history_from_the_files_before_it(home, store, folder):
    first = Thread(home).turn("One", "1", 100)
    second = first.linked().turn("Two", "2", 200)
    home.ticks += 30_000_000
    third = second.linked().start().repeat().context().prompt("Three").say("3").bill(300).end()
    first.turn("Later", "x", 900).path = home.path / folder / first.path.name
    first.save(), second.save()

    assert import_sessions(store, third.save()).imported == [third.id]
    session = store.session(third.id)
    assert texts(session.context()) == ["One", "1", "Two", "2", "Three", "3"]
    assert (charges(session), charges(session, inherited=True)) == ([(300, 0)], [(100, 0), (200, 0)])
    assert sorted(import_sessions(store, [third.path, home.path]).imported) == [first.id, second.id]


def test_a_macs_metadata_is_not_taken_for_a_forks_history(home, store):
    first = Thread(home).turn("One", "1", 100)
    second = first.linked().turn("Two", "2", 200)
    first.save().with_name(f"._{first.path.name}").write_bytes(b"\0\5\x16\7" + bytes(4092))

    assert import_sessions(store, second.save()).ok
    assert texts(store.session(second.id).context()) == ["One", "1", "Two", "2"]


def test_a_parent_that_arrives_late_takes_its_place_before_the_fork(home, imported):
    parent = Thread(home).turn("Zero", "0", 50).start().compact("Zero").end().ask("One").say("1").bill(100)
    fork = parent.event("turn_aborted").linked()
    fork.model = SMALL
    fork.start().repeat().context().prompt("Two").say("2").bill(200).end()
    session = imported(fork)
    assert (texts(session.context()), charges(session)) == (["Two", "2"], [(200, 0)])

    assert import_sessions(EventStore(session.session_dir.parents[1]), parent.save().parent).ok

    assert texts(session.context()) == ["Zero", "Summary", "One", "1", "Two", "2"]
    assert (charges(session), session.meta.status, session.meta.model) == ([(200, 0)], "completed", SMALL)
    assert session.pending_interrupt() is None


@pytest.mark.parametrize("has_parent", [True, False])
def test_a_fork_that_opens_with_a_model_switch_compacts_with_its_parents_model(home, imported, has_parent):
    parent = Thread(home).turn("One", "1", 100)
    fork = parent.linked().switch_model(SMALL, 200)

    assert list(imported(*[parent] * has_parent, fork).meta.cost_by_model) == [BIG]


@pytest.mark.parametrize("order", [1, -1])
def test_a_reverted_thread_is_one_session_that_pays_for_all_its_files(home, store, order):
    thread = Thread(home).turn("One", "1", 100)
    kept = len(thread.lines)
    reverted = thread.turn("Mistake", "x", 200).linked(kept, rollout_of=thread.id).turn("Two", "2", 300)

    for path in [thread.save(), reverted.save()][::order]:
        assert import_sessions(store, path).ok

    session = store.session(thread.id)
    assert (texts(session.context()), session.meta.parent_session_id) == (["One", "1", "Two", "2"], None)
    assert charges(session) == [(100, 0), (200, 0), (300, 0)]


def test_circular_links_hang_nothing(home, imported):
    first = Thread(home).turn("One", "1", 100)
    second = first.linked().turn("Two", "2", 200)
    for base in (first, second):
        link = {"thread_id": base.id, "end_ordinal_exclusive": 5, "end_byte_offset": 1}
        first.lines[0]["payload"]["history_base"] = link

        assert (charges(imported(second, first)), charges(imported(second))) == ([(100, 0)], [(200, 0)])


# Files that grow


def family(home, version):
    parent = Thread(home, version).ask("One").search().call("c").output("c", "ok").bill(100, 1).say("1").bill(110, 2)
    parent.end().ask("Stop").event("turn_aborted").turn("Oops", "x", 120).event("thread_rolled_back", num_turns=1)
    fork = parent.linked() if version == NEW else parent.copied()
    if version == NEW:
        fork.switch_model(SMALL, 130)
    else:
        fork.start().repeat().count(130).compact("One").context()
    return parent, fork.prompt("Two").say("2").bill(140, 4).end().turn("Three", "3", 150)


def outcome(store, thread):
    session = store.session(thread.id)
    meta, context = session.meta, [(event.uuid, event.text) for event in session.context()]
    return meta.cost_by_model, meta.status, meta.model, context, sorted(map(json.dumps, natives(session)))


@pytest.mark.parametrize("version", [NEW, OLD])
@pytest.mark.parametrize("arrival", ["parent first", "fork first", "together", "no parent"])
def test_importing_every_prefix_equals_importing_once(home, store, tmp_path, version, arrival):
    parent, fork = family(home, version)
    threads = {"fork first": [fork, parent], "no parent": [fork]}.get(arrival, [parent, fork])
    steps = []
    for thread in threads:
        data = jsonl(*thread.lines)
        ends = [offset + 1 for offset, byte in enumerate(data) if byte == ord("\n")]
        steps += [(n, thread, data[:cut]) for n, end in enumerate(ends) for cut in (end - (1 if n % 2 else 40), end)]
    if arrival == "together":
        steps.sort(key=lambda step: step[0])

    for _, thread, data in steps:
        thread.save(data)
        assert import_sessions(store, home.path).ok

    once = EventStore(tmp_path / "once")
    import_sessions(once, home.path)
    assert [outcome(store, thread) for thread in threads] == [outcome(once, thread) for thread in threads]
    assert charges(store.session(fork.id)) == [(130, 0), (140, 4), (150, 0)]
    assert texts(store.session(fork.id).context())[-5:] == ["Summary", "Two", "2", "Three", "3"]


@pytest.mark.parametrize("version", [NEW, OLD])
def test_a_full_import_may_follow_one_of_usage_alone(home, store, tmp_path, version):
    parent, fork = family(home, version)
    import_sessions(once := EventStore(tmp_path / "once"), [parent.save(), fork.save()])

    import_sessions(store, home.path, usage_only=True)
    meta = store.session(fork.id).meta
    assert (meta.message_count, meta.workspace, meta.parent_session_id) == (0, "/srv/app", parent.id)
    assert (meta.cost_by_model, meta.status, meta.model) == outcome(once, fork)[:3]

    import_sessions(store, home.path)
    assert outcome(store, fork)[:4] == outcome(once, fork)[:4]


def test_a_deleted_thread_may_go_on_and_be_compacted(home, imported, store):
    home.ticks = (datetime.now(UTC) - timedelta(hours=1) - START) // timedelta(milliseconds=10)
    thread = Thread(home).turn("Secret", "1", 100)
    imported(thread)
    store.delete(thread.id)
    home.ticks += 720_000

    session = imported(thread.turn("Two", "2", 200).compact("Secret", "Two"))

    assert (texts(session.context()), charges(session)) == (["Two", "Summary"], [(200, 0)])


def drafts_of(path):
    return CODEX.read(CODEX.recognise(Candidate(path)), SourceReader())


def test_memory_does_not_follow_the_size_of_the_text(home):
    thread = Thread(home).ask("Go.")
    for number in range(100):
        thread.call(f"c{number}").output(f"c{number}", "x" * 200_000).bill(100 + number)
    path = thread.save()

    tracemalloc.start()
    deque(drafts_of(path), maxlen=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < path.stat().st_size / 3


# Files as people have them


def test_the_usual_folder(home, monkeypatch, tmp_path):
    assert CODEX.usual_places() == [tmp_path / "home" / ".codex"]
    monkeypatch.setenv("CODEX_HOME", str(home.path))
    assert CODEX.usual_places() == [home.path]


def test_a_home_folders_other_files_are_left_alone(home, cli):
    thread, renamed = Thread(home).turn("One", "1", 100), Thread(home).turn("Two", "2", 200)
    thread.save(), renamed.save().rename(home.path / "copy.jsonl")
    (home.path / "history.jsonl").write_bytes(jsonl({"session_id": thread.id, "ts": 1, "text": "One"}))
    (home.path / "session_index.jsonl").write_bytes(jsonl({"id": thread.id, "thread_name": "x", "updated_at": "2026"}))
    (home.path / "tui.jsonl").write_bytes(jsonl({"ts": "2026", "kind": "codex_event", "payload": {"id": "1"}}))
    (home.path / "version.json").write_bytes(jsonl({"latest_version": NEW}))

    report = json.loads(cli("import", home.path, "--json").stdout)

    assert (sorted(report["imported"]), report["bad_lines"]) == ([thread.id, renamed.id], [])


def compress(path):
    path.with_name(f"{path.name}.zst").write_bytes(zstandard.compress(path.read_bytes()))
    path.unlink()


def test_compressed_and_archived_rollouts_read_like_plain_ones(home, store, tmp_path, monkeypatch):
    threads = parent, fork = family(home, NEW)
    import_sessions(plain := EventStore(tmp_path / "plain"), [thread.save() for thread in threads])
    (home.path / "archived_sessions").mkdir()
    compress(parent.path.rename(home.path / "archived_sessions" / parent.path.name))
    compress(fork.path)
    monkeypatch.setenv("CODEX_HOME", str(home.path))

    assert import_sessions(store, format="codex").ok
    assert [outcome(store, thread) for thread in threads] == [outcome(plain, thread) for thread in threads]
    again = import_sessions(plain, format="codex")
    assert (again.ok, again.events) == (True, 0)


def test_a_compressed_rollout_that_is_cut_off_is_not_skipped_in_silence(home, store):
    thread = Thread(home).turn("One", "1", 100)
    packed = thread.save(b"\x28\xb5\x2f\xfd").rename(f"{thread.path}.zst")

    report = import_sessions(store, packed)
    assert (report.ok, "cut off" in report.bad_lines[0].reason) == (False, True)

    thread.save()
    report = import_sessions(store, [packed, thread.path])
    assert (report.ok, report.imported) == (True, [thread.id])


def test_windows_line_ends_a_byte_order_mark_and_blank_lines(home, store, tmp_path):
    threads = family(home, NEW)
    import_sessions(clean := EventStore(tmp_path / "clean"), [thread.save() for thread in threads])
    for thread in threads:
        thread.save(b"\xef\xbb\xbf" + jsonl(*thread.lines).replace(b"\n", b"\r\n\r\n"))

    assert import_sessions(store, home.path).bad_lines == []
    assert [outcome(store, thread) for thread in threads] == [outcome(clean, thread) for thread in threads]


def test_a_fork_whose_header_is_lost_is_not_taken_for_its_parent(home, store):
    parent = Thread(home, OLD).turn("One", "1", 100)
    fork = parent.copied().turn("Two", "2", 200)

    report = import_sessions(store, fork.save(jsonl(*fork.lines)[1:]))

    session = store.session(fork.id)
    assert (report.imported, [bad.line for bad in report.bad_lines]) == ([fork.id], [1])
    assert (charges(session), session.meta.parent_session_id) == ([(200, 0)], parent.id)


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("version", [NEW, OLD, TURNLESS])
def test_a_wrong_value_costs_at_most_its_line(home, tmp_path, version):
    parent, fork = family(home, version)
    parent.save()
    whole, choose, stores = fork.lines, random.Random(5), (EventStore(tmp_path / f"root{n}") for n in count())
    for index in 3 * list(range(len(whole))):
        fork.lines = json.loads(json.dumps(whole))
        holder, key = choose.choice(list(places_in(fork.lines[index])))
        holder[key] = choose.choice([None, -1, 1.5, 10**30, True, "", "\ud800", [], [None], {}, {"type": []}])

        report = import_sessions(store := next(stores), fork.save())

        assert (report.failed, {bad.line for bad in report.bad_lines} - {index + 1}) == ([], set())
        kept = natives(store.session(report.imported[0]))
        assert [line for line in whole if line is not whole[index] and line not in kept] == []


# The public samples

FIELDS = {
    "input": "input_tokens",
    "cache_read": "cache_read_tokens",
    "cache_write": "cache_write_tokens",
    "output": "output_tokens",
    "reasoning": "reasoning_tokens",
    "web_searches": "web_searches",
    "requests": "requests",
}


@needs_samples
def test_the_samples_match_what_was_recorded(store):
    expected = json.loads((SAMPLES / "codex" / "expected.json").read_text())["sessions"]

    report = import_sessions(store, SAMPLES / "codex")

    assert (sorted(report.imported), report.bad_lines) == (sorted(expected), [])
    for session_id, wanted in expected.items():
        session, recorded = store.session(session_id), wanted["recorded"]["by_model"]
        lines = [json.loads(line) for line in (SAMPLES / "codex" / wanted["files"][0]).read_text().splitlines()]
        assert natives(session)[-len(lines) :] == lines
        assert session.meta.parent_session_id == wanted["forked_from"]
        assert (session.meta.cost_by_model.keys(), session.events(types=RunningTotal)) == (recorded.keys(), [])
        for model, cost in session.meta.cost_by_model.items():
            assert {name: getattr(cost, field) for name, field in FIELDS.items()}.items() <= recorded[model].items()
            if not (wanted["cli_version"] == OLD and "priority-tier" in wanted["scenarios"]):
                assert cost.cost_usd == Decimal(recorded[model]["usd"])


@needs_samples
def test_the_published_rollout_matches_its_table(store):
    (session_id,) = import_sessions(store, SAMPLES / "published" / "codex").imported

    meta = store.session(session_id).meta
    cost = meta.cost
    counts = (cost.input_tokens, cost.cache_read_tokens, cost.cache_write_tokens, cost.output_tokens)
    assert (counts, meta.status, cost.unpriced_requests) == ((64_514, 472_320, 0, 6_654), "completed", 0)
