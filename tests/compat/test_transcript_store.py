"""These tests cover `JsonlSessionStore`."""

import json
import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from helpers import assistant, calling, files_of, log_path, texts, user
from roots import is_on_postgres, log_bytes

from eventsink import (
    CompactionBoundary,
    Custom,
    EventStore,
    Interrupt,
    Label,
    ModelChange,
    SessionFinished,
    SessionUpdated,
    ThinkingLevelChange,
    ToolCall,
    ToolResult,
    UnreadableSourceError,
    Usage,
    redact_secrets,
)
from eventsink.compat.transcripts import (
    CompactionNote,
    CustomMessage,
    CustomMessageRegistry,
    JsonlSessionStore,
    MigrationError,
    SessionStore,
    TranscriptMeta,
)
from eventsink.errors import (
    InvalidArgumentError,
    InvalidEventError,
    SequenceConflictError,
    SessionNotFoundError,
    UuidConflictError,
)
from eventsink.storage.reader import LogReader
from eventsink.testing import MemoryFileSystem

pytestmark = pytest.mark.also_on_postgres

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
NEW = TranscriptMeta()


@pytest.fixture
def transcripts(store):
    return JsonlSessionStore(store)


@pytest.fixture
def in_memory(root):
    """This store is quick for long tests, unless their root is PostgreSQL."""
    return JsonlSessionStore(root, fs=None if isinstance(root, str) else MemoryFileSystem())


def said(events):
    return [event.name if isinstance(event, Custom) else getattr(event, "text", event.type) for event in events]


def loaded(transcripts, session_id="s"):
    return said(transcripts.load(session_id)[1])


def usage(tokens=10):
    return Usage(model="demo", input_tokens=tokens, cost_usd=Decimal("0.01"))


def requests(transcripts):
    return transcripts.event_store.session("s").meta.cost.requests


def log_size(transcripts):
    return len(log_bytes(transcripts.event_store))


def test_a_saved_transcript_is_an_ordinary_session(transcripts, store, cli):
    messages = [user("hi"), calling("c1"), usage(), ToolResult(tool_call_id="c1", content="42")]
    meta = transcripts.save_full("s", TranscriptMeta(title="Sums"), messages, {"step": 1})

    assert (meta.id, meta.title, meta.version, meta.sequence) == ("s", "Sums", 1, 1)
    assert transcripts.load_full("s") == (meta, store.session("s").context(), {"step": 1})
    assert ["more" in json.loads(line) for line in log_bytes(store).splitlines()] == [True] * 6 + [False]
    assert json.loads(cli("cost", "--json").stdout)["total"]["cost_usd"] == "0.01"
    assert store.session("s").meta.name == "Sums"
    assert store.session("s").verify().ok
    assert isinstance(transcripts, SessionStore)


def test_plain_dicts_are_messages(transcripts):
    call = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": '{"path": "."}'}}
    chat = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "3 files"},
    ]
    transcripts.save("s", transcripts.save("s", NEW, chat), chat)

    _, (prompt, reply, result) = transcripts.load("s")
    assert (prompt.text, result.tool_name, result.text) == ("hi", "ls", "3 files")
    assert reply.tool_calls == [ToolCall(id="c1", name="ls", arguments={"path": "."})]
    assert transcripts.event_store.session("s").meta.message_count == 3


@pytest.mark.parametrize(
    ("meta", "messages", "error"),
    [
        (NEW, [object()], "CustomMessage"),
        (NEW, [{"content": "no role"}], "role"),
        (NEW, [SessionFinished()], "not part of a transcript"),
        (NEW, [user(agent_id="helper")], "main lane"),
        (NEW, user(), "a list"),
        (None, [], "TranscriptMeta"),
        (TranscriptMeta(created_at=NOON.replace(tzinfo=None)), [], "zone"),
        (TranscriptMeta(sequence=-1), [], "whole number"),
    ],
)
def test_a_bad_save_is_refused_and_leaves_nothing(transcripts, meta, messages, error):
    with pytest.raises((InvalidArgumentError, InvalidEventError), match=error):
        transcripts.save("s", meta, messages)
    assert transcripts.list() == []


def test_an_absent_session_is_not_found_and_is_not_created(transcripts, root):
    for call in (
        lambda: transcripts.load("s"),
        lambda: transcripts.load_entries("s"),
        lambda: transcripts.append("s", [user()]),
        lambda: transcripts.append_entries("s", NEW, []),
        lambda: transcripts.save_state("s", 1),
        lambda: transcripts.save_interrupt("s", Interrupt(reason="stop")),
        lambda: transcripts.delete("s"),
        lambda: transcripts.search("hi", session_ids=["s"]),
    ):
        with pytest.raises(SessionNotFoundError):
            call()
    transcripts.clear_interrupt("s")

    assert transcripts.load_state("s") is transcripts.load_interrupt("s") is None
    assert transcripts.event_store.internals.backend.keys() == []
    assert isinstance(root, str) or list(root.iterdir()) == []


def test_the_sequence_counts_writes_and_survives_a_rebuild(transcripts, store, root):
    meta = transcripts.save("s", TranscriptMeta(sequence=7), [user(), assistant(), usage()])
    sequences = [
        meta.sequence,
        transcripts.append("s", []).sequence,
        transcripts.save_state("s", 1).sequence,
        transcripts.save_interrupt("s", Interrupt(reason="stop")).sequence,
    ]
    store.close()
    if not is_on_postgres(store):
        files_of(store).meta.unlink()
        files_of(store).checkpoint.unlink()

    assert sequences == [8, 9, 10, 10]
    assert JsonlSessionStore(root).load("s")[0].sequence == 10
    for write in (transcripts.save, transcripts.save_entries, transcripts.append_entries):
        with pytest.raises(SequenceConflictError) as caught:
            write("s", meta, [user("stale")])
        assert (caught.value.expected, caught.value.stored) == (8, 10)
    assert loaded(transcripts) == ["hi", "hello"]


def test_processes_that_retry_on_conflict_lose_no_update(transcripts, spawn):
    transcripts.save("s", NEW, [])
    code = """
        from eventsink.errors import SequenceConflictError
        from eventsink.compat.transcripts import JsonlSessionStore
        transcripts, done = JsonlSessionStore(root), 0
        while done < 10:
            meta, messages = transcripts.load("s")
            time.sleep(0.005)
            try:
                transcripts.save("s", meta, [*messages, Message(role="user", content=f"{sys.argv[1]}{done}")])
                done += 1
            except SequenceConflictError:
                pass
    """
    assert [child.wait() for child in [spawn(code, name) for name in "ab"]] == [0, 0]
    assert sorted(loaded(transcripts)) == [f"{name}{number}" for name in "ab" for number in range(10)]
    assert transcripts.load("s")[0].sequence == 21


def test_a_sinks_session_loads_and_its_messages_are_not_saved_over(transcripts, store, emit):
    summary = user("summary")
    emit("s", SessionUpdated(metadata={"own": 1}), user("old"), summary, CompactionBoundary(summary_uuid=summary.uuid))
    emit("s", assistant("aside", agent_id="helper"))
    meta, messages = transcripts.load("s")
    meta = transcripts.save("s", meta, [*messages, assistant("saved")])
    emit("s", user("emitted"))

    with pytest.raises(SequenceConflictError):
        transcripts.save("s", meta, messages)
    assert loaded(transcripts) == ["summary", "saved", "emitted"]
    assert store.session("s").meta.metadata["own"] == 1


def test_times_are_the_callers_when_set_and_else_now(transcripts):
    first = transcripts.save("a", TranscriptMeta(title="A", created_at=NOON, updated_at=NOON), [user()])
    transcripts.save("b", TranscriptMeta(updated_at=NOON + timedelta(days=1)), [user("A prompt")])
    assert [(meta.id, meta.title) for meta in transcripts.list()] == [("b", "A prompt"), ("a", "A")]

    second = transcripts.append_entries("a", replace(first, title="Renamed"), [])
    assert (first.updated_at, second.created_at, second.title) == (NOON, NOON, "Renamed")
    assert transcripts.list()[0] == second


def test_appending_and_listing_do_not_read_the_log(transcripts, store, monkeypatch):
    transcripts.save("s", NEW, [user(str(number)) for number in range(300)])
    store.close()
    store.internals.catalog.catch_up()
    read, forward = [], LogReader.forward
    monkeypatch.setattr(LogReader, "forward", lambda *a, **k: (read.append(each) or each for each in forward(*a, **k)))
    monkeypatch.delattr(LogReader, "backward")

    assert transcripts.append("s", [user()]).sequence == transcripts.list()[0].sequence == 2
    assert len({record.offset for record in read}) <= 2
    assert min(record.fields["seq"] for record in read) > 300


def test_appending_an_event_twice_stores_it_once_unless_it_had_left(transcripts):
    again = user("again")
    transcripts.save("s", NEW, [again, user("other")])
    meta = transcripts.append("s", [again])
    assert loaded(transcripts) == ["again", "other"]

    transcripts.save("s", meta, [])
    transcripts.append("s", [user("before"), again, user("after")])
    assert loaded(transcripts) == ["before", "again", "after"]


def test_all_six_entry_kinds_load_back_and_can_be_filtered(transcripts):
    entries = [
        user(),
        ModelChange(to_model="large"),
        ThinkingLevelChange(to_level="high"),
        CompactionNote(dropped_count=2, tokens_before=900, tokens_after=60),
        Label(text="here", message_index=0),
        Custom(name="compaction", data={"stars": 5}),
    ]
    entries = [each.replace(ts=NOON + timedelta(seconds=number + 0.5)) for number, each in enumerate(entries)]
    transcripts.save_entries("s", transcripts.save_entries("s", NEW, entries), transcripts.load_entries("s")[1])

    def chosen(**options):
        return [entries.index(next(e for e in entries if e.uuid == each.uuid)) for each in load(**options)]

    def load(**options):
        return transcripts.load_with_options("s", **options)[1]

    assert list(map(type, load())) == list(map(type, entries))
    assert (load()[3].dropped_count, load()[3].tokens_before, load()[3].tokens_after) == (2, 900, 60)
    assert loaded(transcripts) == texts(transcripts.event_store.session("s").context()) == ["hi"]
    assert chosen() == [0, 1, 2, 3, 4, 5]
    assert chosen(entry_types=["compaction", "message"]) == [0, 3]
    assert chosen(entry_types=[]) == chosen(last_n_entries=0) == []
    assert chosen(after_timestamp=int(NOON.timestamp()) + 3) == [4, 5]
    assert chosen(after_timestamp=NOON + timedelta(seconds=3)) == [3, 4, 5]
    assert chosen(entry_types=["message", "model_change", "label"], last_n_entries=2) == [1, 4]
    with pytest.raises(InvalidArgumentError, match="labels"):
        load(entry_types=["labels"])


@pytest.mark.parametrize(
    ("saved", "expected"), [("abcd", "abLcd"), ("aBc", "aBLc"), ("abC", "abLC"), ("c", "Lc"), ("xabc", "xabLc")]
)
def test_entries_that_a_save_does_not_replace_keep_their_places(transcripts, saved, expected):
    meta = transcripts.save_entries("s", NEW, [user("a"), user("b"), Label(text="L"), user("c")])
    transcripts.save("s", meta, list(map(user, saved)))
    meta = transcripts.save("t", NEW, [user("a"), user("b"), CustomMessage(name="L"), user("c")])
    transcripts.save_entries("t", meta, list(map(user, saved)))

    assert said(transcripts.load_entries("s")[1]) == loaded(transcripts, "t") == list(expected)
    assert said(transcripts.load_entries("t")[1]) == list(saved)


def test_notes_before_the_first_message_are_kept(transcripts):
    meta = transcripts.save_entries("s", NEW, [Label(text="L"), user("a"), user("b")])
    assert said(transcripts.load_entries("s")[1]) == ["L", "a", "b"]

    transcripts.save("s", meta, [user("b")])
    assert said(transcripts.load_entries("s")[1]) == ["L", "b"]


@dataclass
class Note:
    text: str


def test_a_custom_message_is_kept_whether_or_not_it_can_be_decoded(transcripts, store, caplog):
    registry = CustomMessageRegistry()
    registry.register_type("note", Note)
    registry.register("broken", lambda data: data.pop("secret") / 0)
    customs = [
        CustomMessage(name="note", data=Note("plain")),
        CustomMessage(name="note", data={"text": "newer", "colour": "red"}),
        CustomMessage(name="broken", data={"secret": 1}),
        CustomMessage(name="unknown", data=[1]),
    ]
    transcripts.save("s", NEW, [user(), *customs, assistant()])
    meta, messages = transcripts.load("s", registry)
    before = log_bytes(store).count(b"\n")
    transcripts.save("s", meta, messages)

    assert [each.value for each in messages[1:5]] == [Note("plain"), Note("newer"), None, None]
    assert [each.data for each in transcripts.load("s")[1][1:5]] == [each.data for each in customs]
    assert log_bytes(store).count(b"\n") == before + 1
    assert texts(store.session("s").context()) == ["hi", "hello"]
    assert "broken" in caplog.text
    with pytest.raises(InvalidArgumentError, match="unknown"):
        registry.deserialize("unknown", 1)


def test_state_is_written_only_when_it_changes_and_none_is_a_state(transcripts, store):
    meta = transcripts.save("s", NEW, [])
    assert transcripts.load_state("s", "absent") == "absent"
    for state in ({"n": 1}, {"n": 1}, {"n": True}, None, None):
        meta = transcripts.save_full("s", meta, [], state)
        assert repr(transcripts.load_state("s", "absent")) == repr(state)

    assert store.session("s").meta.event_counts["state_saved"] == 3


def test_an_interrupt_is_saved_replaced_and_cleared(transcripts, store):
    messages = [user(), calling("c1", "c2")]
    transcripts.save("s", NEW, messages)
    first, second = (
        Interrupt(reason="approval", pending_tool_calls=[call], context_snapshot=messages, system_prompt="Be kind")
        for call in messages[1].tool_calls
    )
    transcripts.save_interrupt("s", first)
    transcripts.save_interrupt("s", second)
    assert transcripts.load_interrupt("s").model_dump() == second.model_dump()
    assert [call.tool_call_id for call in store.session("s").calls_awaiting_approval()] == ["c2"]

    transcripts.clear_interrupt("s")
    assert transcripts.load_interrupt("s") is None
    transcripts.save_interrupt("s", first)
    assert transcripts.load_interrupt("s").context_snapshot == messages


def test_redaction_covers_everything_and_does_not_defeat_the_difference(store):
    transcripts, key = JsonlSessionStore(store, redact=redact_secrets, durability="synced"), "sk-" + "A1" * 20
    meta = TranscriptMeta(title=key)
    for _ in range(2):
        meta = transcripts.save_full("s", meta, [user(key), CustomMessage(name="n", data=key), usage()], {"k": key})
    transcripts.save_interrupt("s", Interrupt(reason=key))

    assert key.encode() not in log_bytes(store)
    assert loaded(transcripts) == ["[REDACTED]", "n"]
    assert (store.session("s").meta.message_count, requests(transcripts)) == (1, 1)


def test_a_synced_write_survives_power_loss():
    fs = MemoryFileSystem()
    meta = JsonlSessionStore("/runs", fs=fs, durability="synced").save_full("s", NEW, [user()], 5)

    after, messages, state = JsonlSessionStore("/runs", fs=fs.after_power_loss()).load_full("s")
    assert (after, texts(messages), state) == (meta, ["hi"], 5)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.folder_in_ci
def test_any_sequence_of_changes_loads_back_equal(in_memory, seed):
    chance, wanted = random.Random(seed), []
    meta, labels, dropped = in_memory.save("s", NEW, []), 0, [user("spare")]

    def fresh():
        text = chance.choice(["ok", "yes", str(chance.random())])
        return chance.choice([user(text), assistant(text), CustomMessage(name=text)])

    for _ in range(40):
        at, action = chance.randrange(len(wanted) + 1), chance.randrange(10)
        if action == 0:
            wanted.append(fresh())
            meta = in_memory.append("s", wanted[-1:])
        elif action == 1:
            meta, labels = in_memory.append_entries("s", meta, [Label(text="label")]), labels + 1
        else:
            if action == 2:
                chance.shuffle(wanted)
            elif action == 3:
                dropped += wanted[at : at + 3]
                del wanted[at : at + 3]
            elif action == 4 and at < len(wanted):
                field = "name" if isinstance(wanted[at], Custom) else "content"
                wanted[at] = wanted[at].replace(**{field: chance.choice(["ok", "edited"])})
            elif action == 5:
                wanted.insert(at, chance.choice(dropped + wanted))
            elif action == 6:
                wanted = [CustomMessage(name=e.name) if isinstance(e, Custom) else user(e.text) for e in wanted]
            elif action == 7:
                wanted = in_memory.load("s")[1]
            else:
                wanted[at:at] = [fresh(), fresh()]
            meta = in_memory.save("s", meta, wanted)
        now, messages = in_memory.load("s")
        assert (now, said(messages)) == (meta, said(wanted))
        assert [getattr(each, "role", None) for each in messages] == [getattr(each, "role", None) for each in wanted]
        assert len(in_memory.load_with_options("s", entry_types="label")[1]) == labels
    assert meta.sequence == 41


def turn(number):
    """Replies and their figures repeat, as a bot's do."""
    return [user(f"question {number}"), assistant("ok"), usage(10 + number % 2)]


@pytest.mark.parametrize("rebuilt", [False, True], ids=["kept", "rebuilt"])
@pytest.mark.parametrize("window", [None, 9, 10, 11], ids=["growing", "window", "cut-at-usage", "cut-at-reply"])
@pytest.mark.parametrize("pinned", [False, True], ids=["plain", "pinned"])
@pytest.mark.folder_in_ci
def test_saving_after_each_turn_grows_the_log_linearly_and_counts_each_response_once(
    in_memory, rebuilt, window, pinned
):
    meta, kept, sizes = NEW, [], []
    for turns in range(1, 41):
        kept += turn(turns - 1)
        events = [event for number in range(turns) for event in turn(number)] if rebuilt else kept
        wanted = [user("Be brief")] * pinned + events[-(window or 0) :]
        meta = in_memory.save_full("s", meta, wanted, {"notes": "x" * 5000})
        meta = in_memory.append_entries("s", meta, [Label(text="turn")])
        sizes.append(log_size(in_memory))

    assert sizes[39] - sizes[29] < 1.05 * (sizes[19] - sizes[9]) < 30_000
    assert (in_memory.event_store.session("s").meta.message_count, requests(in_memory)) == (80 + pinned, 40)
    assert loaded(in_memory) == texts(event for event in wanted if not isinstance(event, Usage))


def test_usage_is_never_refunded_and_a_new_reply_is_a_new_response(transcripts):
    prompt, reply, bill = turn(0)
    meta = NEW
    for messages, expected in [
        ([prompt, reply, bill], 1),
        ([prompt], 1),
        ([prompt, reply, bill], 1),
        ([prompt, reply.replace(content="edited"), bill], 1),
        ([prompt, assistant("another"), usage()], 2),
        ([prompt, assistant("another"), usage(), usage()], 3),
    ]:
        meta = transcripts.save("s", meta, messages)
        assert requests(transcripts) == expected
    with pytest.raises(UuidConflictError):
        transcripts.save("s", meta, [prompt, reply, bill.replace(input_tokens=99)])
    transcripts.append("s", [usage()])
    assert requests(transcripts) == 4


@dataclass
class Step:
    source_version: int
    target_version: int

    def migrate(self, meta, entries):
        marked = [entry.replace(content=f"{entry.text}{meta.version}") for entry in entries]
        return [{"role": "system", "content": "first"}, *marked] if self.source_version == 1 else marked


def test_migrators_run_in_a_chain_on_load_and_once_only(transcripts, store):
    transcripts.save_full("s", TranscriptMeta(version=0), [user("a"), CustomMessage(name="note"), user("b")], "state")
    newer, before = transcripts.with_migrators([Step(1, 2), Step(0, 1)]), log_bytes(store)
    meta, messages, state = newer.load_full("s")

    assert (meta.version, said(messages), state) == (2, ["first", "a01", "note", "b01"], "state")
    assert (log_bytes(store), newer.list()[0].version) == (before, 0)
    assert newer.save_state("s", "other").version == 0
    assert (newer.append("s", [user("c")]).sequence, newer.list()[0].version) == (3, 2)
    assert loaded(newer) == ["first", "a01", "note", "b01", "c"]
    assert newer.save("t", NEW, []).version == 2


def test_a_migrated_transcript_saves_back_as_it_loaded(transcripts):
    transcripts.save("s", NEW, [user("a")])
    newer = transcripts.with_migrators([Step(1, 2)])

    newer.save("s", *newer.load("s"))
    assert loaded(newer) == ["first", "a1"]


@pytest.mark.parametrize("version", [0, 3])
def test_a_version_that_no_migrator_reaches_from_is_refused(transcripts, version):
    transcripts.save("s", TranscriptMeta(version=version), [user()])

    with pytest.raises(MigrationError, match=f"version {version}"):
        transcripts.with_migrators([Step(1, 2)]).load("s")
    with pytest.raises(InvalidArgumentError, match="later version"):
        transcripts.with_migrators([Step(1, 1)])


def test_search_finds_only_what_is_in_a_transcript_now(transcripts):
    meta = transcripts.save("s", TranscriptMeta(title="Garden"), [user(f"tulip tulip {n}") for n in range(30)])
    meta = transcripts.save("s", meta, [user("Water the tulip bed", ts=NOON), CustomMessage(name="n", data="tulip")])
    transcripts.append_entries("s", meta, [Label(text="a tulip of some kind"), CompactionNote(tokens_before=908)])
    transcripts.save("t", NEW, [user("tulip")])

    def found(query, **options):
        return sorted(said(hit.entry for hit in transcripts.search(query, **options)))

    assert transcripts.open_search_index() == transcripts.rebuild_search_index() == []
    assert found("tulip", session_ids=["s"], max_results=2) == ["Water the tulip bed", "a tulip of some kind"]
    assert found("tulip", entry_types=["label"]) == ["a tulip of some kind"]
    assert found("tulip", start_time=NOON, end_time=NOON) == ["Water the tulip bed"]
    assert found("compaction 908") == ["compaction"]
    assert found("") == found("tulip", max_results=0) == found("tulip", entry_types=[]) == found("Garden") == []
    (hit,) = transcripts.search("water BED")
    assert (hit.session_id, hit.session_title, hit.snippet) == ("s", "Garden", "Water the tulip bed")


@pytest.mark.files
def test_the_default_root_is_the_command_lines_and_new_ids_differ(monkeypatch, root):
    monkeypatch.setenv("EVENTSINK_ROOT", str(root))

    assert JsonlSessionStore().root == JsonlSessionStore.default_dir() == EventStore().root == root
    assert root.is_dir()
    assert JsonlSessionStore.new_session_id() != JsonlSessionStore.new_session_id()


@pytest.fixture
def old_file(root):
    """Write a Swink file into the root, and check afterwards that it is untouched."""
    written = {}

    def write(name, data=None):
        header = {"id": "x", "title": "Old", "created_at": "2026-04-01T09:00:00Z", "sequence": 4}
        message = {"role": "user", "content": [{"type": "text", "text": "tulip"}], "timestamp": 1775034000}
        lines = [header | {"updated_at": "2026-04-02T09:00:00Z"}, message, {"_state": True, "data": 12}]
        root.mkdir(exist_ok=True)
        path = root / f"{name}.jsonl"
        written[path] = "".join(json.dumps(line) + "\n" for line in lines) if data is None else data
        path.write_text(written[path])

    yield write
    assert {path: path.read_text() for path in written} == written


@pytest.mark.parametrize(
    "first_use",
    [
        lambda transcripts: transcripts.load("s")[0].sequence == 4,
        lambda transcripts: [meta.title for meta in transcripts.list()] == ["Old"],
        lambda transcripts: transcripts.search("tulip")[0].session_id == "s",
        lambda transcripts: transcripts.search("tulip", session_ids=["s"])[0].session_id == "s",
        lambda transcripts: transcripts.load_state("s") == 12,
        lambda transcripts: transcripts.load_interrupt("s") is None,
        lambda transcripts: transcripts.append("s", []).sequence == 5,
        lambda transcripts: transcripts.save_entries("s", TranscriptMeta(sequence=4), [user("tulip")]).title == "Old",
        lambda transcripts: transcripts.rebuild_search_index() == [],
    ],
)
@pytest.mark.files
def test_any_first_use_takes_an_old_file_over(transcripts, store, old_file, first_use):
    old_file("s")

    assert first_use(transcripts)
    assert texts(store.session("s").context()) == ["tulip"]


@pytest.mark.parametrize("was_loaded", [False, True])
@pytest.mark.files
def test_a_deleted_old_session_stays_deleted(transcripts, root, old_file, was_loaded):
    old_file("s")
    if was_loaded:
        transcripts.load("s")
    transcripts.delete("s")

    again = JsonlSessionStore(root)
    assert again.list() == again.search("tulip") == []
    for call in (again.load, again.delete):
        with pytest.raises(SessionNotFoundError):
            call("s")
    again.save("s", NEW, [user("new")])
    assert loaded(again) == ["new"]


@pytest.mark.parametrize("data", ["", "not json\n", '{"other":"program"}\n', '{"entry_type":"novel","data":{}}\n'])
@pytest.mark.files
def test_an_unreadable_old_file_raises_and_is_never_replaced(transcripts, old_file, data):
    old_file("s", data)
    old_file("good")

    for call in (lambda: transcripts.load("s"), lambda: transcripts.save("s", NEW, [])):
        with pytest.raises(UnreadableSourceError, match=r"s\.jsonl"):
            call()
    for results in (transcripts.list(), transcripts.search("tulip")):
        assert (len(results), [each.session_id for each in results.skipped_sessions]) == (1, ["s"])
    transcripts.delete("s")
    assert transcripts.list().skipped_sessions == []


@pytest.mark.files
def test_an_id_never_names_an_old_file_outside_the_root(transcripts, old_file):
    old_file("../outside")

    for session_id in ("../outside", "x" * 1000, "a\0b"):
        with pytest.raises(SessionNotFoundError):
            transcripts.load(session_id)


@pytest.mark.files
def test_a_takeover_redacts(store, old_file):
    key = "sk-" + "A1" * 20
    old_file("s", json.dumps({"role": "user", "content": [{"type": "text", "text": key}], "timestamp": 1}))

    assert loaded(JsonlSessionStore(store, redact=redact_secrets)) == ["[REDACTED]"]
    assert key.encode() not in log_bytes(store)


@pytest.mark.files
def test_a_takeover_that_crashed_is_done_again(transcripts, store, old_file):
    old_file("s")
    log_path(store).parent.mkdir(parents=True)
    log_path(store).write_bytes(b'{"seq":1,"type":"session_st')

    assert loaded(transcripts) == ["tulip"]
