"""A watch reads only what running sessions have gained, and stores what a plain import would."""

import json
import os
import shutil
from pathlib import Path

import pytest
from claude_code_files import SESSION, Transcript, call, chat, usage
from helpers import SAMPLES, needs_samples

from eventsink import EventStore, import_sessions, redact_secrets
from eventsink.transfer.importing import run_import
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.watching import ImportWatch


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def said(store, session_id=SESSION):
    return [event.text for event in store.session(session_id).context()]


def summary(store):
    return {
        meta.id: (meta.name, meta.status, meta.cost, [(e.uuid, e.text) for e in store.session(meta.id).context()])
        for meta in store.sessions()
    }


@pytest.fixture
def watching(store):
    watch = ImportWatch()
    return lambda **options: run_import(store, ImportRequest("claude", **options), watch)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts the bytes that a process reads")
@pytest.mark.parametrize("options", [{}, {"usage_only": True}, {"redact": redact_secrets, "tags": {"a": "b"}}])
def test_a_new_turn_costs_a_small_part_of_the_transcript(store, watching, options):
    transcript = Transcript()
    for turn in range(200):
        transcript.user(f"question {turn} " + "words " * 5000)
        transcript.reply(f"msg-{turn}", "answer", model="a-model-without-a-price")
    transcript.note("cost-state", modelUsage={})
    transcript.write()
    import_sessions(store, "claude", **options)  # before the watch begins
    watching(**options)
    transcript.user("one more")
    transcript.reply("msg-last", "the end")
    size, before = transcript.write().stat().st_size, bytes_read()

    report = watching(**options)

    assert bytes_read() - before < size / 5
    assert (report.imported, store.session(SESSION).meta.cost.requests) == ([SESSION], 201)


def test_a_line_that_arrives_in_pieces_is_stored_once_and_bad_lines_keep_their_numbers(store, watching):
    transcript = chat(turns=3)
    data = transcript.data + b"not json\n"
    for end in (len(chat(turns=1).data), len(chat(turns=2).data) - 30, len(chat(turns=2).data) - 1, len(data)):
        transcript.write(data=data[:end])
        report = watching()

    assert said(store) == [f"{word} {turn}" for turn in range(3) for word in ("question", "answer")]
    assert [line.line for line in report.bad_lines] == [7]


def test_a_response_that_grows_between_rounds_counts_once(store, watching):
    transcript = chat()
    transcript.user("go on")
    for output, stop in ((1, None), (20, None), (50, "tool_use")):
        transcript.reply("msg-long", call(f"call-{output}"), usage(output), stop)
        transcript.write()
        watching()

    cost = store.session(SESSION).meta.cost
    assert (cost.requests, cost.output_tokens) == (2, 60)


def test_subagents_that_begin_and_grow_between_rounds(store, watching, tmp_path):
    transcript, agent = chat(), Transcript(start=10, agent="a1")
    transcript.write()
    watching()
    for turn in range(3):
        agent.user(f"task {turn}")
        agent.reply(f"msg-agent-{turn}", "done")
        about = agent.write().with_suffix(".meta.json")
        about.exists() or about.write_text(json.dumps({"agentType": "Explore"}))
        watching()

    assert [row.keys["agent"] for row in store.costs(by="agent").rows if row.cost.requests == 3] == ["Explore"]
    shutil.rmtree(store.root / "cache")
    assert import_sessions(store, "claude").events == 0


def test_a_subagents_final_count_may_be_read_before_its_response(store, watching):
    transcript, agent = chat(), Transcript(start=10, agent="a1")
    agent.user("task")
    transcript.user("its result", toolUseResult={"agentId": "a1", "usage": usage(70)})
    transcript.write()
    agent.write()
    watching()
    agent.reply("msg-agent", "done", usage(1), stop=None)
    agent.write()
    watching()

    cost = store.session(SESSION).meta.cost
    assert (cost.output_tokens, cost.lower_bound_requests) == (80, 0)


def test_a_file_that_was_rewritten_is_read_again(store, watching):
    transcript = chat(turns=2)
    transcript.write()
    watching()
    transcript.lines[2:] = []
    transcript.user("another question, at greater length " * 20)
    transcript.write()

    assert watching().bad_lines == []
    assert said(store)[-1].startswith("another question")


def test_a_deleted_session_does_not_come_back_in_part(store, watching):
    transcript = chat(turns=2)
    transcript.write()
    watching()
    store.delete(SESSION)
    transcript.user("still in the past")
    transcript.write()

    assert watching().withheld == [SESSION]
    assert SESSION not in store


def test_a_log_that_was_lost_is_imported_again(store, watching):
    transcript = chat()
    transcript.write()
    watching()
    shutil.rmtree(store.root / "sessions" / SESSION)
    transcript.user("next")
    transcript.write()
    watching()

    assert said(store) == ["question 0", "answer 0", "next"]


def test_another_import_between_rounds_doubles_nothing(store, watching):
    transcript = chat()
    for importing in (watching, lambda: import_sessions(EventStore(store.root), "claude"), watching):
        transcript.user("again")
        transcript.reply(f"msg-{len(transcript.lines)}", "yes")
        transcript.write()
        importing()

    assert (len(said(store)), store.session(SESSION).meta.cost.requests) == (8, 4)


@needs_samples
@pytest.mark.parametrize("folder", ["claude-code", "codex"])
def test_the_samples_line_by_line(tmp_path, folder):
    sources = shutil.copytree(SAMPLES / folder, tmp_path / "sources", copy_function=shutil.copyfile)
    largest = sorted(sources.rglob("*.jsonl"), key=os.path.getsize)[-3:]
    files = {path: path.read_bytes().splitlines(keepends=True) for path in largest}
    watched, plain, watch = EventStore(tmp_path / "watched"), EventStore(tmp_path / "plain"), ImportWatch()
    for count in range(5, max(map(len, files.values())) + 7, 7):
        for path, lines in files.items():
            path.write_bytes(b"".join(lines[:count]))
        run_import(watched, ImportRequest(largest), watch)
        import_sessions(plain, largest)

        assert summary(watched) == summary(plain)
