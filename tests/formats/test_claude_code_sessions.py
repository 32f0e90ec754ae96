"""Imported sessions are easy to recognise, and an archive from the first release gains the same."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from claude_code_files import FORK, OTHER, SESSION, Transcript, call, chat, text, time, usage
from helpers import TESTS

from eventsink import EventStore, SessionUpdated, SessionWriter, Usage, import_sessions, redact_secrets
from eventsink.transcript.items import busy_time
from eventsink.transcript.model import TranscriptModel

OPENED = "<ide_opened_file>The user opened a.py</ide_opened_file>"
CLEAR = (
    "<command-name>/clear</command-name>\n  <command-message>clear</command-message>\n  <command-args></command-args>"
)
REVIEW = (
    "<command-message>review</command-message>\n<command-name>/review</command-name>\n<command-args>12</command-args>"
)
SHELL = "<bash-input>git status</bash-input>"


def imported(store, *transcripts, **options):
    for each in transcripts:
        each.write()
    assert import_sessions(store, "claude", **options).ok
    return store.session(transcripts[0].session)


def saying(*prompts, session=SESSION):
    t = Transcript(session)
    for prompt in prompts:
        t.user(prompt)
    return t


@pytest.mark.parametrize(
    ("prompts", "name"),
    [
        ([[text(OPENED), text("fix it")], "thanks"], "fix it"),
        ([f"{OPENED}\nfix it\n<system-reminder>hush</system-reminder>"], "fix it"),
        ([OPENED], ""),
        ([OPENED, "fix it"], "fix it"),
        ([CLEAR], "/clear"),
        ([CLEAR, SHELL, "fix it"], "fix it"),
        ([SHELL], "!git status"),
        ([REVIEW, "thanks"], "/review 12"),
        (["<b>bold</b> is broken"], "<b>bold</b> is broken"),
    ],
)
def test_the_name_is_the_persons_own_words(store, prompts, name):
    assert imported(store, saying(*prompts)).meta.name == name


def test_a_name_holds_no_part_of_a_secret(store):
    t = saying(f"{OPENED}{'word ' * 9}ghp_{'a1' * 20}")

    assert "ghp_" not in imported(store, t, redact=redact_secrets).meta.name


def test_a_title_beats_a_summary_which_may_come_later_and_from_another_file(store):
    t, other = chat(), chat(OTHER)
    imported(store, t)
    other.lines.insert(0, {"type": "summary", "summary": "Tides", "leafUuid": t.tip})
    assert (imported(store, other).meta.name, store.session(SESSION).meta.name) == ("question 0", "Tides")

    t.lines.append({"type": "summary", "summary": "High tides", "leafUuid": t.tip})
    assert imported(store, t).meta.name == "High tides"
    t.note("ai-title", aiTitle="Titled")
    t.lines.append({"type": "summary", "summary": "Late", "leafUuid": t.tip})
    assert imported(store, t).meta.name == "Titled"


def test_commands_are_shown_as_typed(store, cli):
    output = "<bash-stdout>all clean</bash-stdout><bash-stderr></bash-stderr>"
    session = imported(store, saying(CLEAR, REVIEW, [text(OPENED), text("fix it")], SHELL, output))
    cli("export", SESSION, "--format", "markdown", "-o", "out.md")
    cli("export", SESSION, "--format", "html", "-o", "out.html")

    for shown in (cli("show", SESSION).stdout, Path("out.md").read_text(), Path("out.html").read_text()):
        assert all(each in shown for each in ("/clear", "/review 12", "!git status", "all clean", "opened a.py"))
        assert not any(each in shown for each in ("command-name", "bash-input", "bash-stdout"))
    assert (session.context()[0].text, session.meta.status) == (CLEAR, "completed")


def test_a_session_that_broke_off_stays_active_for_a_day(store, monkeypatch):
    t, moment = Transcript(), datetime.now(UTC)
    t.user("go", timestamp=moment.isoformat())
    assert imported(store, t).meta.status == "active"

    monkeypatch.setattr("eventsink.formats.common.idle.IDLE_AFTER", timedelta(days=-1))
    import_sessions(store, "claude")

    assert (store.session(SESSION).meta.status, store.session(SESSION).meta.updated_at) == ("interrupted", moment)


def bookkeeping(session):
    t = Transcript(session)
    t.lines.append({"type": "summary", "summary": "Elsewhere", "leafUuid": "gone"})
    return t


def test_bookkeeping_alone_comes_last_and_never_empties_a_session(store):
    t, exited = bookkeeping(SESSION), Transcript(FORK, start=100)
    exited.user(CLEAR)
    assert (imported(store, exited).meta.status, store.resolve("last")) == ("empty", FORK)
    t.copy(chat())
    imported(store, t, bookkeeping(OTHER))

    assert [(each.id, each.status) for each in store.sessions()] == [
        (SESSION, "completed"),
        (OTHER, "empty"),
        (FORK, "empty"),
    ]
    assert (store.sessions(limit=1)[0].id, store.resolve("last")) == (SESSION, SESSION)
    assert imported(store, bookkeeping(SESSION)).meta.status != "empty"


def delegating(prompt="count", answered=True, model="claude-haiku-4-5"):
    t, sub = saying("delegate"), Transcript(start=2, agent="a1")
    t.reply("m1", call("c1", "Task") | {"input": {"subagent_type": "Explore", "prompt": "count"}}, stop="tool_use")
    sub.user(prompt)
    sub.reply("s1", "three", usage(7), model=model)
    if answered:
        t.result("c1", timestamp=time(9), toolUseResult={"agentId": "a1"})
    return t, sub


def by_agent(store):
    return {row["agent"]: (row["requests"], row["cost_usd"]) for row in store.costs("agent").to_json()["rows"]}


@pytest.mark.parametrize(("prompt", "answered"), [("count", False), ("reworded", True)])
def test_a_subagent_is_named_by_its_call(store, prompt, answered):
    session = imported(store, *delegating(prompt, answered))

    assert ([lane.agent for lane in session.lanes()], by_agent(store)["Explore"][0]) == ([None, "Explore"], 1)


@pytest.mark.parametrize(
    ("tool", "source", "seconds", "is_estimate", "is_work"),
    [
        ("Bash", None, 3000, True, False),
        ("Bash", None, 3, True, True),
        ("Bash", "user_temporary", 3, True, False),
        ("Bash", "config", 3000, False, True),
        ("AskUserQuestion", "config", 3, True, False),
    ],
)
def test_a_wait_for_the_person_is_not_working_time(store, tool, source, seconds, is_estimate, is_work):
    t = Transcript()
    t.reply("m1", call("c1", tool), stop="tool_use")
    t.result("c1", timestamp=time(seconds), permissionDecision=source and {"decision": "accept", "source": source})
    model = TranscriptModel(SESSION)
    for record in imported(store, t).records():
        model.apply(record)

    (turn,) = model.turns()
    assert turn.calls[0].run.timing == (timedelta(seconds=seconds), is_estimate)
    assert busy_time(turn.spans()).total_seconds() == seconds * is_work


def test_the_program_and_the_latest_branch_are_noted_beside_other_metadata(store):
    t = Transcript()
    t.user("a", gitBranch="main")
    imported(store, t)
    with SessionWriter.open_existing(store.root / "sessions" / SESSION) as writer:
        writer.write(SessionUpdated(metadata={"branch": "main", "ticket": 7}))
    for branch in ("fix", "main", "HEAD"):
        t.user("b", gitBranch=branch)

    meta = imported(store, t).meta

    assert (meta.program, meta.metadata) == ("claude-code", {"branch": "main", "ticket": 7})


def through_a_gateway(guess=150_000, has_result=False, request_id=None, session=SESSION):
    t = saying("hi", session=session)
    t.reply("g1", call("c1"), usage(0, guess), stop=None, requestId=None)
    if has_result:
        t.result("c1")
    t.reply("g1", "done", usage(300, 1000, cache_read_input_tokens=152_000), requestId=request_id)
    return t


@pytest.mark.parametrize("shape", [{}, {"guess": 190_000}, {"has_result": True}, {"request_id": "r1"}])
@pytest.mark.parametrize("lengths", [[None], [2, None], [None, 2]])
def test_a_gateways_early_snapshot_is_no_response_of_its_own(store, shape, lengths):
    for length in lengths:
        t = through_a_gateway(**shape)
        t.lines = t.lines[:length]
        cost = imported(store, t).meta.cost

    assert (cost.requests, float(cost.cost_usd), cost.lower_bound_requests) == (1, 0.0531, 0)


def test_unfinished_responses_under_one_id_stay_apart(store):
    t = Transcript()
    for number in range(3):
        t.reply("same", call(f"c{number}"), usage(1, 100 + number), stop=None, requestId=None)
        t.result(f"c{number}")
    t.reply("same", "done", usage(9, 200), requestId=None)

    assert imported(store, t).meta.cost.requests == 4


def cut_short(session=SESSION):
    t = saying("hi", session=session)
    t.reply("cut", "a long answer", usage(1), apiBlockIndex=0)
    t.reply("whole", "No", usage(1), apiBlockIndex=0)
    t.lines[-1]["message"]["stop_details"] = None
    return t


def test_a_response_that_was_cut_after_its_last_block_is_a_lower_bound(store):
    assert [each.lower_bound for each in imported(store, cut_short()).events(types=Usage)] == [True, None]


def write_released_transcripts():
    """These are the transcripts from which release 4469e5f made `released-claude-code`."""
    ids = [f"{n}{SESSION[1:]}" for n in "456"]
    titled, (t, sub) = Transcript(ids[0]), delegating()
    titled.user([text(OPENED), text("fix it")], gitBranch="fix")
    titled.note("ai-title", aiTitle="Titled")
    unpriced = Transcript(start=5, agent="a2")
    unpriced.user("count")
    unpriced.reply("s2", "four", model="mystery")
    for each in (titled, t, sub, unpriced, through_a_gateway(session=ids[1]), cut_short(ids[2]), bookkeeping(OTHER)):
        each.write()
    t.write(f"{SESSION}/tool-results/c1.txt", b"all of it")
    return ids


def test_an_archive_from_the_first_release_ends_up_as_a_new_one(store):
    ids, paths, old = write_released_transcripts(), ["claude"], EventStore("old")
    shutil.copytree(TESTS / "formats/released-claude-code", "old/sessions")

    def outcome(of):
        assert import_sessions(of, paths).ok
        sessions = [
            (m.id, m.name, m.status, m.program, m.metadata, m.cost, m.message_count, m.event_counts.get("custom"))
            for m in of.sessions()
        ]
        return sessions, by_agent(of), [lane.agent for lane in of.session(SESSION).lanes()]

    assert old.session(ids[1]).meta.cost.requests == 2
    logs = {path: path.read_bytes() for path in Path("old").rglob("events.jsonl")}

    assert outcome(old) == outcome(store)
    assert all(path.read_bytes().startswith(data) for path, data in logs.items())
    Path("old/cache/imported.json").unlink()
    assert import_sessions(old, paths).events == 0
    assert [report.ok for report in old.verify()] == [True] * 5
