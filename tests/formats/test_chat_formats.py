"""clawft's and nanobot's files, and OpenAI-style chat dicts."""

import json
import re
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import unquote

import pytest
from helpers import SAMPLES, assistant, calling, texts, user
from hypothesis import given
from hypothesis import strategies as st

from eventsink import (
    Audit,
    ContextSet,
    Custom,
    EventStore,
    Image,
    Message,
    SessionStarted,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    export_session,
)
from eventsink.events.codec import to_draft
from eventsink.formats import formats
from eventsink.formats.common.chat_names import is_valid_key
from eventsink.formats.common.openai_chat import from_chat, to_chat
from eventsink.formats.common.reading import Candidate
from eventsink.testing import MemoryFileSystem
from eventsink.transfer.importing import import_sessions

CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}


def header(zone="+00:00", second=30, **fields):
    times = {"created_at": f"2026-03-01T09:00:00{zone}", "updated_at": f"2026-03-01T09:00:{second}{zone}"}
    return {"_type": "metadata", **times, "metadata": {}} | fields


def said(content, second, role="user", zone="+00:00", **extras):
    return {"role": role, "content": content, "timestamp": f"2026-03-01T09:00:{second:02}{zone}", **extras}


def write(name, *lines):
    path = Path("old", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]]


def claims(path):
    sources = (each.recognise(Candidate(path)) for each in formats().values())
    return [(source.format, source.session_id) for source in sources if source]


def consolidated(session):
    return session.saved_state("last_consolidated", "chat").value


def samples():
    for name in ("clawft", "nanobot"):
        if (expected := SAMPLES / name / "expected.json").exists():
            for file, facts in json.loads(expected.read_bytes())["sessions"].items():
                yield pytest.param(name, SAMPLES / name / file, facts, id=f"{name}/{file}")


@pytest.mark.parametrize(("format", "path", "expected"), list(samples()))
def test_a_sample_matches_what_is_expected(store, format, path, expected):
    key = expected["key"] or "telegram:garden_club"
    assert claims(path) == [(format, key)]
    if key == "cli:torn":  # clawft loses the message that follows the torn one on its line
        expected = expected | {"messages": 3, "roles": {"user": 2, "assistant": 1}}

    report = import_sessions(store, path, tz="UTC")

    session = store.session(key)
    context, notes = session.context(), [note.name for note in session.events(types=Custom)]
    messages = [event for event in context if isinstance(event, Message)]
    assert session.meta.created_at == datetime.fromisoformat(expected["created_at"]).replace(tzinfo=UTC)
    assert expected | {"key": key} == {
        "key": session.meta.id,
        "created_at": expected["created_at"],
        "metadata": session.meta.metadata,
        "last_consolidated": consolidated(session),
        "messages": session.meta.message_count,
        "roles": Counter(getattr(event, "role", "tool") for event in context),
        "hidden_messages": sum(bool(message.synthetic) for message in messages),
        "tool_calls": sum(len(message.tool_calls) for message in messages),
        "other_records": len(notes) - notes.count("nanobot.checkpoint"),
        "unreadable_lines": len(report.bad_lines),
        "has_checkpoint": "nanobot.checkpoint" in notes,
        "tokens": session.meta.cost.requests or None,
    }
    if format == "clawft" and not report.bad_lines:
        exported = export_session(store, key, "clawft", "out")
        assert (Path(exported.files[0]).name, exported.left_out) == (path.name, {})
        assert lines_of(exported.files[0]) == lines_of(path)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(), max_size=5)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("01$a"), inner))


def partly(**fields):
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries(
        {}, optional={k: v | values for k, v in fields.items()}
    )


urls = st.sampled_from(["data:image/png;base64,AAAA", "data:,x", "https://example.com/a.png"])
parts = partly(type=st.just("text"), text=st.text()) | partly(
    type=st.just("image_url"), image_url=partly(url=urls, detail=st.just("low"))
)
arguments = values.map(json.dumps) | st.sampled_from(["", "{broken", "NaN", "[" * 200 + "]" * 200])
calls = partly(id=st.just("c1"), type=st.just("function"), function=partly(name=st.just("f"), arguments=arguments))
chat_dicts = partly(
    role=st.sampled_from(["user", "assistant", "tool"]),
    content=st.text() | st.just("lone \ud800") | st.none() | st.lists(parts, max_size=3),
    tool_calls=st.lists(calls, max_size=2),
    tool_call_id=st.just("c1"),
    name=st.text(),
    reasoning_content=st.text(),
    other=values,
)


@given(st.lists(chat_dicts, min_size=1, max_size=4))
def test_any_chat_dict_comes_back_from_a_log_exactly(messages):
    store = EventStore("/runs", fs=MemoryFileSystem())
    with store.internals.writers.borrow("s") as engine:
        engine.write([to_draft(from_chat(message)) for message in messages])
    store.close()

    assert [to_chat(event) for event in store.session("s").context()] == messages


def test_a_chat_dict_becomes_ordinary_blocks_and_is_not_stored_twice():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS", "detail": "low"}}
    asked = from_chat({"role": "user", "content": [{"type": "text", "text": "WORDS"}, picture], "name": "ana"})
    called = from_chat({"role": "assistant", "content": "WORDS", "reasoning_content": "hm", "tool_calls": [CALL]})
    answered = from_chat({"role": "tool", "content": "WORDS", "tool_call_id": "c1", "name": "tide"})

    assert asked.content == [Text(text="WORDS"), Image(media_type="image/png", data="PIXELS")]
    call = ToolCall(id="c1", name="tide", arguments={"port": "Oban"})
    assert called.content == [Thinking(thinking="hm"), Text(text="WORDS"), call]
    assert (answered.type, answered.tool_call_id, answered.tool_name) == ("tool_result", "c1", "tide")
    assert not re.search("WORDS|PIXELS", repr([asked.native, called.native, answered.native]))
    assert from_chat({"role": "user", "content": "hi"}).native is None


@pytest.mark.parametrize(
    ("name", "first", "claim"),
    [
        ("irc%3Asail%5Fclub.jsonl", header(), ("clawft", "irc:sail_club")),
        ("irc_sail_club.jsonl", header(), ("clawft", "irc:sail_club")),
        ("irc_sail_club.jsonl", header(zone=""), ("nanobot", "irc:sail_club")),
        ("irc_sail_club.jsonl", header(zone="", key="irc_sail:club"), ("nanobot", "irc_sail:club")),
        ("irc%3A1.jsonl", header(zone="", key="irc_1"), ("nanobot", "irc:1")),
        ("aXJjOjE.jsonl", header(zone="", key="irc:1", last_archived=0), ("nanobot", "irc:1")),
        ("aXJjOjE.jsonl", "{damaged header", ("clawft", "irc:1")),
        ("a.JSONL", header(), ("clawft", "a")),
        ("%FF.jsonl", header(), ("clawft", "%FF")),
        (".irc_1.jsonl", header(), None),
    ],
)
def test_one_format_claims_a_file_and_finds_its_key(name, first, claim):
    assert claims(write(name, first, said("hi", 1))) == ([claim] if claim else [])


def test_other_programs_files_are_left_to_them():
    assert not {"clawft", "nanobot"} & dict(claims(write("transcript.jsonl", said("hi", 1, id="msg_001")))).keys()
    assert claims(write("notes.jsonl", {"created_at": "2026-03-01T09:00:00"})) == []


def test_importing_a_grown_rewritten_or_cleared_file_adds_only_what_is_new(store):
    def after_import(*lines):
        report = import_sessions(store, write("irc%3A1.jsonl", *lines))
        return report.events, texts(store.session("irc:1").context())

    twice = [said("again", 1), said("again", 1)]
    assert after_import(header(), *twice) == (5, ["again", "again"])
    assert after_import(header(), *twice, said("more", 40)) == (1, ["again", "again", "more"])
    reordered = [dict(reversed(line.items())) for line in (header(), *twice, said("more", 40))]
    assert after_import(*reordered)[0] == 0

    assert after_import(header(second=45, metadata={"a": 1}, last_consolidated=2), *twice, said("more", 40))[0] == 2
    session = store.session("irc:1")
    assert (session.meta.metadata, consolidated(session)) == ({"a": 1}, 2)

    assert after_import(header(second=55), said("afresh", 50))[1] == ["afresh"]
    assert (session.meta.message_count, session.meta.metadata, consolidated(session)) == (4, {}, 0)


def test_a_message_inserted_in_the_middle_of_a_file_takes_its_place(store):
    first, last = said("first", 1), said("last", 3)
    import_sessions(store, write("a.jsonl", header(), first, last))
    import_sessions(store, write("a.jsonl", header(second=45), first, said("between", 2), last))

    assert [message.text for message in store.session("a").context()] == ["first", "between", "last"]


def test_a_nanobot_file_that_clawft_has_carried_on_is_still_one_file(store):
    kept = said("kept", 2)
    import_sessions(store, write("a.jsonl", header(key="a"), said("dropped", 1), kept))
    import_sessions(store, write("a.jsonl", header(second=45), kept, said("new", 3)))

    assert [message.text for message in store.session("a").context()] == ["kept", "new"]


def test_nanobots_later_additions_are_kept_and_are_not_messages(store):
    state, turn = {"_type": "provider_state", "state": {"cursor": 7}}, {"version": 1, "checkpoint": {"phase": "tools"}}
    hidden = said("Carry on.", 2, zone="", _hidden_history=True)
    first = header(zone="", key="irc:1", last_archived=1, last_consolidated=0)
    write("aXJjOjE.jsonl", state, first, said("High tide?", 1, zone=""), hidden)
    write("aXJjOjE.checkpoint.json", turn)

    assert import_sessions(store, "old", tz=timezone(timedelta(hours=9))).ok

    session = store.session("irc:1")
    assert [(note.name, note.native) for note in session.events(types=Custom)] == [
        ("nanobot.provider_state", state),
        ("nanobot.checkpoint", turn),
    ]
    assert (session.meta.message_count, session.meta.last_prompt, consolidated(session)) == (2, "High tide?", 1)
    assert session.meta.created_at == datetime(2026, 3, 1, tzinfo=UTC)
    assert [(event.native, event.native_format) for event in session.context(last=1)] == [(hidden, "nanobot")]


def test_an_archive_mark_past_the_end_is_reset(store):
    import_sessions(store, write("a.jsonl", header(zone="", last_archived=9), said("hi", 1, zone="")))

    assert consolidated(store.session("a")) == 0


def test_a_bad_line_costs_only_itself_and_odd_values_cost_nothing(store, caplog):
    odd = [{"content": 7, "timestamp": "yesterday"}, said("x", 3, role="tool") | {"timestamp": "0001-01-01T00:00:00"}]
    path = write("a.jsonl", header(metadata=3, last_consolidated="x"), '{"content":"cut', "", "[1]", *odd)
    path.write_bytes(before := b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))

    report = import_sessions(store, path)

    assert [(Path(bad.file).name, bad.line) for bad in report.bad_lines] == [("a.jsonl", 2), ("a.jsonl", 4)]
    assert [event.native for event in store.session("a").context()] == odd
    assert path.read_bytes() == before
    assert "ISO 8601" in caplog.text
    assert "last_consolidated" in caplog.text


def test_an_imported_clawft_file_is_exported_byte_for_byte(store):
    lines = [
        header(".123456789+00:00", metadata={"é": [1]}, last_consolidated=1),
        said("", 1, "assistant", ".000000001+00:00", tool_calls=[CALL]),
        said("06:10", 2, "tool", tool_call_id="c1", name="tide"),
        said([{"type": "text", "text": "later than the header says"}], 40),
    ]
    options = {"sort_keys": True, "separators": (",", ":"), "ensure_ascii": False}
    path = write("irc%3Aa%2Db.jsonl", *(json.dumps(line, **options) for line in lines))
    import_sessions(store, path)

    assert export_session(store, "irc:a-b", "clawft", "out").left_out == {}
    assert Path("out", path.name).read_bytes() == path.read_bytes()


def test_a_nanobot_session_is_exported_with_zones_and_text(store):
    lines = [said([{"type": "text", "text": "Tide?"}], 1, zone=""), said(None, 2, "assistant", "", tool_calls=[CALL])]
    first = header(zone="", last_consolidated=1)
    import_sessions(store, write("a.jsonl", first, {"_type": "provider_state"}, *lines), tz="UTC")

    report = export_session(store, "a", "clawft", "out")

    assert lines_of(report.files[0]) == [
        header(last_consolidated=1),
        said("Tide?", 1),
        said("", 2, "assistant", tool_calls=[CALL]),
    ]
    assert report.left_out == {"custom records": 1}


def test_any_session_is_exported_and_what_does_not_fit_is_counted(store, emit):
    emit("s", SessionStarted(goal="Look", tags={"a": "b"}), user("dropped"), ContextSet(ranges=[]))
    emit("s", user([Text(text="See"), Image(url="https://example.com/a.png")]), user("aside", agent_id="sub"))
    emit("s", calling("c1"), Usage(input_tokens=1), ToolResult(tool_call_id="c1", content={"n": 1}, audit=Audit()))
    emit("s", assistant([Thinking(thinking="hm", signature="sig"), Text(text="One")]))

    report = export_session(store, "s", "clawft", "out")

    first, *lines = lines_of(report.files[0])
    assert first.keys() == {"_type", "created_at", "updated_at", "metadata", "last_consolidated"}
    assert all(line.pop("timestamp").endswith("+00:00") for line in lines)
    call = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": '{"q":"c1"}'}}
    assert lines == [
        {"role": "user", "content": "See"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"n":1}', "tool_call_id": "c1"},
        {"role": "assistant", "content": "One", "reasoning_content": "hm"},
    ]
    kinds = ["tags", "session details", "messages outside the context", "images", "subagent messages"]
    assert Counter(report.left_out) >= Counter([*kinds, "usage records", "tool audits", "thinking signatures"])


def test_an_id_that_clawft_would_refuse_is_exported_under_one_that_it_takes(store, emit):
    ids = ["a/b", "a\\b", "a...b", "é" * 120, "é" * 121, "x" * 1000]
    for session_id in ids:
        emit(session_id, user())
        export_session(store, session_id, "clawft", "out")

    assert [is_valid_key(unquote(path.stem)) for path in Path("out").iterdir()] == [True] * len(ids)
