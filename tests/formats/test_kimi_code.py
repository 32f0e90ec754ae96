import json

import pytest
from coding_agents import check_samples
from helpers import jsonl, needs_samples, texts

from eventsink import Usage, import_sessions
from eventsink.formats.kimi_code import IMPORTER
from eventsink.testing import check_importer

T = 1_767_600_000_000
COUNTS = {"inputOther": 5, "inputCacheRead": 50, "inputCacheCreation": 0, "output": 10}


def told(text, kind="user"):
    message = {"role": "user", "content": [{"type": "text", "text": text}], "origin": {"kind": kind}}
    return {"type": "context.append_message", "message": message}


def turn(prompt, reply, reason="completed"):
    part = {"type": "content.part", "part": {"type": "text", "text": reply}}
    return [
        *({"type": "turn.prompt"}, told(prompt), {"type": "llm.request", "model": "kimi-k2.5", "provider": "openai"}),
        {"type": "usage.record", "model": "alias", "usage": COUNTS, "usageScope": "turn"},
        *(
            {"type": "context.append_loop_event", "event": each}
            for each in (part, {"type": "step.end", "usage": COUNTS})
        ),
        {"type": "turn.ended", "reason": reason},
    ]


def write(folder, state=(), **agents):
    for name, entries in agents.items():
        lines = [each | {"time": T + n} for n, each in enumerate(entries, 1)]
        (folder / "agents" / name).mkdir(parents=True)
        header = {"type": "metadata", "protocol_version": "1.5", "created_at": T}
        (folder / "agents" / name / "wire.jsonl").write_bytes(jsonl(header, *lines))
    (folder / "state.json").write_text(json.dumps({"cwd": "/srv/shop", "createdAt": T} | dict(state)))
    return folder.parent


@needs_samples
def test_real_files_match_the_ledger(store):
    for id_, expected in check_samples(store, "kimi-code").items():
        meta = store.session(id_).meta
        status = "interrupted" if expected["scenario"] == "killed" else "completed"
        assert (meta.parent_session_id, meta.status) == (expected.get("parent"), status)
    assert store.costs().complete


def test_a_fork_pays_only_for_what_follows_and_a_subagent_has_a_lane(store, tmp_path):
    child = [{"type": "profile.bind", "profileName": "coder"}, *turn("look", "seen", "failed")]
    write(tmp_path / "kimi/s", {"title": "Cart"}, main=turn("one", "two"), a=child)
    fork = {"forkedFrom": "s", "createdAt": T + 9, "title": "Fork: s"}
    folder = write(
        tmp_path / "kimi/f", fork, main=[*turn("one", "two"), {"type": "forked"}, *turn("3", "4", "cancelled")]
    )

    check_importer(IMPORTER, folder, {"s": {"requests": 2, "unpriced_requests": 0}, "f": {"requests": 1}})
    import_sessions(store, folder)

    parent, fork = store.session("s"), store.session("f").meta
    assert (parent.meta.name, parent.meta.status, fork.status) == ("Cart", "completed", "interrupted")
    assert ([lane.agent for lane in parent.lanes()], texts(parent.context("a"))) == ([None, "coder"], ["look", "seen"])
    usage = next(iter(parent.events(types=Usage)))
    assert (usage.model, usage.message_uuid) == ("kimi-k2.5", parent.context()[1].uuid)


@pytest.mark.parametrize(
    ("change", "context"),
    [
        ({"type": "context.apply_compaction", "keptUserMessageCount": 2}, ["three", "five", "short"]),
        (
            {"type": "context.apply_compaction", "keptUserMessageCount": 2, "keptHeadUserMessageCount": 1},
            ["one", "five", "short"],
        ),
        ({"type": "context.undo", "count": 2}, ["one", "two"]),
        ({"type": "context.clear"}, []),
    ],
)
def test_the_context_follows_compaction_undo_and_clear(store, tmp_path, change, context):
    turns = [*turn("one", "two"), *turn("three", "four"), *turn("five", "six"), told("a reminder", "injection")]
    folder = write(tmp_path / "kimi/s", main=[*turns, change | {"summary": "short"}, told("next")])

    check_importer(IMPORTER, folder, {"s": {"output_tokens": 30}})
    import_sessions(store, folder)

    assert texts(store.session("s").context()) == [*context, "next"]
