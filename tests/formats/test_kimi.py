import json
from hashlib import md5

import pytest
from helpers import jsonl, needs_samples, texts
from support.coding_agents import check_samples

from eventsink import Message, import_sessions
from eventsink.formats.kimi import IMPORTER
from eventsink.testing import check_importer

COMPACTED = "<system>Previous context has been compacted. Here is the compaction output:</system>"


def turn(word, *within):
    usage = {"token_usage": {"input_other": 5, "output": 7, "input_cache_read": 9}, "message_id": word}
    reply = [("ContentPart", {"type": "text", "text": f"{word}."}), ("StatusUpdate", usage), ("TurnEnd", {})]
    return [("TurnBegin", {"user_input": f"{word}?"}), ("StepBegin", {}), *within, *reply]


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "kimi").mkdir()
    (home / "kimi.json").write_text(json.dumps({"work_dirs": [{"path": "/srv/other"}, {"path": "/srv/shop"}]}))
    return home


def write(home, name, events, title=None, start=1.76e9):
    (folder := home / "sessions" / md5(b"/srv/shop").hexdigest() / name).mkdir(parents=True)
    lines = [{"timestamp": start + n, "message": {"type": k, "payload": p}} for n, (k, p) in enumerate(events)]
    (folder / "wire.jsonl").write_bytes(jsonl({"type": "metadata"}, *lines))
    (folder / "state.json").write_text(json.dumps({"custom_title": title, "title_generated": bool(title)}))
    return folder


def imported(store, home, **requests):
    check_importer(IMPORTER, home, {id_: {"requests": count} for id_, count in requests.items()})
    import_sessions(store, home)
    return store.session("s")


@needs_samples
def test_real_sessions_equal_the_ledger(store):
    for id_, expected in check_samples(store, "kimi").items():
        session = store.session(id_)
        assert (session.meta.status == "completed") == (expected["scenario"] != "killed")
        assert expected["prompts"][0].startswith(session.meta.name)
        assert texts(session.context())[0].startswith("## Goal") == (expected["scenario"] == "compaction")


def test_a_compaction_takes_its_summary_from_the_context_files_and_keeps_two_messages(store, home):
    compaction = ("CompactionEnd", {})
    folder = write(home, "s", [*turn("One"), *turn("Two", compaction), *turn("Three", compaction)], "Counting")
    for name, summary in (("context_2", "First."), ("context_10", "First."), ("context", "Second.")):
        content = [{"type": "text", "text": text} for text in (COMPACTED, summary)]
        # Kimi CLI writes the summary before `CompactionEnd`, so it must be in the first half, which is imported early.
        rest = [{"role": "_checkpoint", "id": number} for number in range(10)]
        (folder / f"{name}.jsonl").write_bytes(jsonl({"role": "user", "content": content}, *rest))

    session = imported(store, home, s=5)

    assert texts(session.context()) == ["Second.", "Two.", "Three?", "Three."]
    assert (session.meta.name, session.meta.workspace, session.meta.cost.lower_bound_requests) == (
        "Counting",
        "/srv/shop",
        2,
    )


@pytest.mark.parametrize("has_own_log", [True, False])
def test_a_subagents_events_count_once(store, home, has_own_log):
    lane = {"agent_id": "a1", "subagent_type": "coder"}
    wrapped = [("SubagentEvent", lane | {"event": {"type": k, "payload": p}}) for k, p in turn("Sub")]
    write(home, "s", turn("One", *wrapped))
    if has_own_log:
        write(home, "s/subagents/a1", turn("Sub"), start=1.76e9 + 2)

    assert [(each.agent, each.text) for each in imported(store, home, s=2).context("a1")] == [
        ("coder", "Sub?"),
        ("coder", "Sub."),
    ]
    assert texts(store.session("s").events(types=Message)) == ["One?", "Sub?", "Sub.", "One."]


def test_a_fork_names_its_parent_and_pays_only_for_what_is_new(store, home):
    write(home, "s", turn("One"), "Counting")
    write(home, "f", [*turn("One"), *turn("Two")], "Fork: Counting")

    imported(store, home, s=1, f=1)

    fork = store.session("f")
    assert (fork.meta.parent_session_id, [bool(each.inherited) for each in fork.context()]) == ("s", [1, 1, 0, 0])


@pytest.mark.parametrize(
    ("prompt", "ending", "status", "kept"),
    [
        ("Two?", "TurnEnd", "failed", 3),
        ("Two?", "StepInterrupted", "interrupted", 3),
        ("/clear", "TurnEnd", "completed", 0),
    ],
)
def test_a_turn_without_an_answer(store, home, prompt, ending, status, kept):
    write(home, "s", [*turn("One"), ("TurnBegin", {"user_input": prompt}), (ending, {})])

    session = imported(store, home, s=1)

    assert (session.meta.status, len(session.context())) == (status, kept)
