"""These tests cover `SessionManager` and `ChatSession`."""

import asyncio
import copy
import errno
import json
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest
from helpers import SAMPLES, assistant, calling, fs_of, log_path, texts, user
from hypothesis import given
from hypothesis import strategies as st
from roots import is_on_postgres, log_bytes

from eventsink import (
    CompactionBoundary,
    DamagedLogError,
    EventSinkError,
    EventStore,
    InvalidArgumentError,
    InvalidEventError,
    InvalidSessionIdError,
    SessionNotFoundError,
    StorageError,
    ToolResult,
    Usage,
    redact_secrets,
)
from eventsink.compat.chat import ChatSession, SessionManager
from eventsink.disk.filesystem import LocalFileSystem, make_dirs, read_file, write_all
from eventsink.testing import MemoryFileSystem

pytestmark = pytest.mark.also_on_postgres

KEY = "irc:1"


def in_a_loop(test):
    return wraps(test)(lambda *arguments, **keywords: asyncio.run(test(*arguments, **keywords)))


@pytest.fixture(params=["disk", pytest.param("memory", marks=pytest.mark.files)])
def chats(request, root):
    manager = SessionManager(root, fs=MemoryFileSystem() if request.param == "memory" else None)
    yield manager
    manager.store.close()


def contents(session):
    return [message["content"] for message in session.messages]


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}


def log_size(chats, key=KEY):
    return fs_of(chats.store).stamp(log_path(chats.store, key))[0]


def old_lines(*said, **header):
    first = {"_type": "metadata", "created_at": "2026-03-01T09:00:00Z", "metadata": {"old": True}} | header
    lines = [first, *({"role": "user", "content": text, "timestamp": "2026-03-01T09:00:01Z"} for text in said)]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def put(chats, name, data):
    fs = fs_of(chats.store)
    make_dirs(fs, chats.sessions_dir)
    with closing(fs.open(chats.sessions_dir / name, "append")) as file:
        write_all(file, 0, data)


async def started(chats, *said):
    for text in said:
        await chats.append_turn(KEY, "user", text)
    return await chats.get_or_create(KEY)


@in_a_loop
async def test_a_session_comes_back_as_it_was_saved_and_is_an_ordinary_one(chats):
    session = await chats.get_or_create(KEY)
    assert await chats.list_sessions() == []
    with pytest.raises(SessionNotFoundError):
        await chats.load_session(KEY)
    session.messages.append({"role": "system", "content": "No time given."})
    session.add_message("user", "Tide \ud800?", {"media": ("a.png", b"\xff"), "seq": 1})
    session.add_message("assistant", None, tool_calls=[call("c1")], reasoning_content="Look.")
    session.add_message("tool", "06:10", tool_call_id="c1", name="tide", timestamp="2020-01-01T00:00:00")
    session.add_message("assistant", "At ten past six.")
    session.metadata["port"], session.last_consolidated = "Oban", 2

    await chats.save_session(session)

    loaded = await chats.load_session(KEY)
    assert loaded == await chats.get_or_create(KEY) == replace(session, updated_at=loaded.updated_at)
    assert loaded.updated_at >= session.updated_at
    assert await chats.list_sessions() == [KEY]
    reader = chats.store.session(KEY)
    assert texts(reader.context())[2:] == ["", "06:10", "At ten past six."]
    assert reader.context()[2].tool_calls[0].arguments == {"port": "Oban"}
    assert (reader.meta.metadata, reader.orphaned_tool_calls(), reader.verify().ok) == ({"port": "Oban"}, [], True)
    assert log_bytes(chats.store, KEY).count(b"ten past six") == 1


@in_a_loop
async def test_a_copy_is_the_callers_own(chats):
    await chats.append_turn(KEY, "user", "hi", seen=[1])
    session = await chats.get_or_create(KEY)
    session.messages[0]["seen"].append(2)
    assert (await chats.get_or_create(KEY)).messages[0]["seen"] == [1]

    await chats.save_session(session)
    session.messages[0]["seen"].append(3)

    assert (await chats.get_or_create(KEY)).messages[0]["seen"] == [1, 2]


@in_a_loop
async def test_a_session_that_the_sink_recorded_can_be_carried_on(store, emit):
    chats = SessionManager(store)
    emit(KEY, user("old"))
    assert contents(await chats.get_or_create(KEY)) == ["old"]
    emit(KEY, CompactionBoundary(summary_uuid="sum"), user("aside", agent_id="sub"), calling("c1"))
    emit(KEY, Usage(input_tokens=5), ToolResult(tool_call_id="c1", content={"n": 1}))
    await chats.get_or_create(KEY)
    emit(KEY, assistant("summary", uuid="sum"))

    session = await chats.get_or_create(KEY)
    session.add_message("user", "new")
    before = log_bytes(store, KEY).count(b"\n")
    await chats.save_session(session)

    assert contents(session) == ["summary", None, '{"n":1}', "new"]
    assert session.messages[1]["tool_calls"][0]["function"] == {"name": "search", "arguments": '{"q":"c1"}'}
    assert log_bytes(store, KEY).count(b"\n") == before + 1


@pytest.mark.parametrize("window", [None, 5])
@in_a_loop
async def test_saving_after_each_turn_adds_the_same_each_time(window):
    chats = SessionManager("/chats", fs=MemoryFileSystem())
    session, sizes = await chats.get_or_create(KEY), []
    for _ in range(100):
        session.add_message("user", "the same")
        session.messages = copy.deepcopy(session.messages[-window:] if window else session.messages)
        await chats.save_session(session)
        sizes.append(log_size(chats))
    await chats.save_session(session)

    assert sizes[99] - sizes[79] < (sizes[29] - sizes[9]) * 1.05
    assert log_size(chats) == sizes[-1]
    assert (await chats.load_session(KEY)).messages == session.messages


@in_a_loop
@pytest.mark.files
async def test_a_turn_and_a_cached_read_do_not_reread_a_long_session(root):
    class Counting(LocalFileSystem):
        def open(self, path, mode):
            file = super().open(path, mode)
            read = file.read
            file.read = lambda offset, size: sizes.append(len(data := read(offset, size))) or data
            return file

    sizes = []
    async with SessionManager(root, fs=Counting()) as chats:
        await chats.save_session(ChatSession(KEY, [{"role": "user", "content": "x" * 2000}] * 1000))
        await chats.get_or_create(KEY)
    sizes.clear()

    await chats.append_turn(KEY, "user", "one more")
    assert len((await chats.get_or_create(KEY)).messages) == 1001
    assert sum(sizes) < 50_000

    await chats.invalidate(KEY)
    await chats.get_or_create(KEY)
    assert sum(sizes) > 2_000_000
    await chats.close()


@in_a_loop
async def test_the_cache_keeps_only_the_most_recent_sessions():
    chats = SessionManager("/chats", fs=MemoryFileSystem(), cache_size=2)
    for key in "abac":
        await chats.save_session(await chats.get_or_create(key))

    assert list(chats._storage.cache._views) == ["a", "c"]


@in_a_loop
async def test_clearing_keeps_the_history_the_metadata_and_a_turn_that_it_never_saw(chats):
    session = await started(chats, "one", "two")
    session.metadata["port"], session.last_consolidated = "Oban", 2
    await chats.save_session(session)
    await chats.append_turn(KEY, "user", "meanwhile")

    session.clear()
    await chats.save_session(session)

    loaded = await chats.get_or_create(KEY)
    assert (contents(loaded), loaded.metadata, loaded.last_consolidated) == (["meanwhile"], {"port": "Oban"}, 0)
    assert chats.store.session(KEY).meta.message_count == 3


@given(st.lists(st.lists(st.sampled_from("abcde"), max_size=6), min_size=1, max_size=6), st.booleans())
def test_any_list_that_is_saved_is_the_list_that_is_loaded(lists, by_hand):
    async def check():
        async with SessionManager("/chats", fs=MemoryFileSystem()) as chats:
            session = await chats.get_or_create(KEY)
            for said in lists:
                session = ChatSession(KEY) if by_hand else session
                session.messages = [{"role": "user", "content": text} for text in said]
                session.last_consolidated = said.count("a") * 2
                await chats.save_session(session)
                for loaded in (await chats.get_or_create(KEY), await chats.load_session(KEY)):
                    assert (loaded.messages, loaded.last_consolidated) == (session.messages, session.last_consolidated)

    asyncio.run(check())


@in_a_loop
async def test_two_copies_both_keep_their_changes(chats):
    first = await started(chats, "shared")
    first.metadata = {"kept": 0, "dropped": 0}
    await chats.save_session(first)
    second = await chats.get_or_create(KEY)
    first.add_message("user", "first")
    first.metadata = {"kept": 0, "first": 1}
    second.add_message("user", "second")
    second.metadata["second"], second.last_consolidated = 2, 2

    for session in (first, second, first, second):
        await chats.save_session(session)

    merged = await chats.get_or_create(KEY)
    assert (contents(merged), merged.metadata) == (["shared", "first", "second"], {"kept": 0, "first": 1, "second": 2})
    assert merged.last_consolidated == 1  # nobody has summarised "first"


@in_a_loop
async def test_many_tasks_lose_nothing_and_keep_their_order(chats):
    async def turn(number):
        session = await chats.get_or_create(KEY)
        session.add_message("user", number)
        await asyncio.gather(chats.save_session(session), chats.save_session(session))

    await asyncio.gather(*map(turn, range(40)), *(chats.append_turn("b", "user", number) for number in range(100)))

    assert sorted(contents(await chats.load_session(KEY))) == list(range(40))
    assert contents(await chats.load_session("b")) == list(range(100))


@in_a_loop
@pytest.mark.folder_in_ci
async def test_processes_take_turns_and_the_cache_follows_them(store, spawn):
    code = """
        import asyncio
        from eventsink.compat.chat import SessionManager
        async def main(chats):
            stale = await chats.get_or_create("irc:1")
            print("loaded")
            input()
            for number in range(10):
                stale.add_message("user", f"{sys.argv[1]}{number}")
                await chats.save_session(stale)
        asyncio.run(main(SessionManager(root)))
    """
    chats = SessionManager(store)
    if is_on_postgres(store):
        await started(chats, "old")
    else:
        put(chats, "irc_1.jsonl", old_lines("old"))
    children = [spawn(code, name) for name in "ab"]
    assert [child.stdout.readline() for child in children] == ["loaded\n"] * 2
    assert contents(await chats.get_or_create(KEY)) == ["old"]
    for child in children:
        print(file=child.stdin, flush=True)
    assert [child.wait() for child in children] == [0, 0]
    assert sorted(contents(await chats.get_or_create(KEY))) == [*(f"{a}{n}" for a in "ab" for n in range(10)), "old"]

    await chats.append_turn(KEY, "user", "held here")
    assert spawn("store.delete('irc:1')").wait() == 0
    assert contents(await chats.get_or_create(KEY)) == []


@in_a_loop
async def test_a_stale_copy_does_not_bring_a_deleted_session_back(chats):
    session = await started(chats, "secret")
    await chats.delete_session(KEY)
    await chats.delete_session(KEY)
    await chats.save_session(session)
    assert await chats.list_sessions() == []

    session.add_message("user", "later")
    await chats.save_session(session)

    assert contents(await chats.load_session(KEY)) == ["later"]


@in_a_loop
async def test_a_copy_saved_under_another_key_is_saved_whole(chats):
    session = await started(chats, "one")
    session.key = "irc:2"
    await chats.save_session(session)

    assert contents(await chats.load_session("irc:2")) == contents(await chats.load_session(KEY)) == ["one"]


@in_a_loop
async def test_a_cancelled_save_is_finished_once():
    entered, go_on = threading.Event(), threading.Event()

    def pause(operation, path):
        if operation == "write" and path.name == "events.jsonl":
            entered.set()
            assert go_on.wait(30)

    chats = SessionManager("/chats", fs=MemoryFileSystem(pause))
    session = await chats.get_or_create(KEY)
    session.add_message("user", "one")
    saving = asyncio.create_task(chats.save_session(session))
    await asyncio.to_thread(entered.wait)
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    session.add_message("user", "two")
    again = asyncio.create_task(chats.save_session(session))
    await asyncio.sleep(0)
    go_on.set()
    await again

    assert texts(chats.store.session(KEY).context()) == ["one", "two"]
    assert chats.store.session(KEY).meta.message_count == 2


@in_a_loop
async def test_no_operation_touches_the_disk_on_the_loops_thread():
    loop_thread, offences = threading.current_thread(), []

    def refuse(operation, path):
        if threading.current_thread() is loop_thread:
            offences.append(operation)
            raise AssertionError("on the loop")

    fs = MemoryFileSystem(refuse)
    async with await SessionManager.discover("/home/ana", fs=fs) as chats:
        await asyncio.to_thread(put, chats, "irc_1.jsonl", old_lines("old"))
        assert await chats.list_sessions() == [KEY]
        await chats.save_session(await started(chats, "new"))
        await chats.invalidate(KEY)
        assert contents(await chats.load_session(KEY)) == ["old", "new"]
        await chats.flush()
        await chats.delete_session(KEY)
        await SessionManager.with_dir("/other", fs=fs).close()

    assert offences == []
    with pytest.raises(AssertionError, match="on the loop"):
        chats.store.sessions()


@in_a_loop
async def test_a_failed_save_can_be_tried_again_and_a_failed_sync_is_raised():
    def fail(name):
        def before(operation, path):
            if operation == name and path.name == "events.jsonl":
                raise OSError(errno.ENOSPC, "No space left")

        return before

    chats = SessionManager("/chats", fs=(fs := MemoryFileSystem()))
    session = await started(chats, "one")
    session.add_message("user", "two")
    fs.before = fail("write")
    with pytest.raises(StorageError, match="No space"):
        await chats.save_session(session)
    fs.before = fail("sync")
    await chats.save_session(session)

    with pytest.raises(StorageError, match="No space"):
        await chats.close()
    assert contents(await chats.get_or_create(KEY)) == ["one", "two"]


@in_a_loop
async def test_a_synced_turn_survives_power_loss():
    await SessionManager("/chats", fs=(fs := MemoryFileSystem()), durability="synced").append_turn(KEY, "user", "kept")

    assert texts(EventStore("/chats", fs=fs.after_power_loss()).session(KEY).context()) == ["kept"]


@pytest.mark.parametrize("damage", [lambda data: data.replace(b"one", b"two"), lambda data: b""])
@in_a_loop
@pytest.mark.files
async def test_a_damaged_session_raises_and_is_not_replaced(store, damage):
    async with SessionManager(store) as chats:
        await chats.append_turn(KEY, "user", "one")
    log = log_path(store, KEY)
    log.write_bytes(damaged := damage(log.read_bytes()))

    for attempt in (
        chats.get_or_create(KEY),
        chats.append_turn(KEY, "user", "x"),
        chats.save_session(ChatSession(KEY)),
    ):
        with pytest.raises(DamagedLogError):
            await attempt
    assert log.read_bytes() == damaged
    await chats.delete_session(KEY)
    assert await chats.list_sessions() == []


@pytest.mark.parametrize("key", ["", "é" * 129, "a..b", "a/b", "a\\b", "a\n", "\0", "\ud800", None])
@in_a_loop
@pytest.mark.files
async def test_every_operation_refuses_a_bad_key(root, key):
    chats = SessionManager(root)
    attempts = [chats.get_or_create(key), chats.load_session(key), chats.delete_session(key)]
    for attempt in (*attempts, chats.append_turn(key, "user", "hi"), chats.save_session(ChatSession(key))):
        with pytest.raises(InvalidSessionIdError):
            await attempt
    assert not root.exists()


@in_a_loop
async def test_any_valid_key_works(chats):
    keys = ["é" * 128, "a b\t\x7f", ".", "A:b", "a:b", "a_b", "%41"]
    for key in keys:
        await chats.append_turn(key, "user", key)

    assert await chats.list_sessions() == sorted(keys)
    assert [contents(await chats.load_session(key)) for key in keys] == [[key] for key in keys]


@in_a_loop
async def test_a_wrong_value_is_named(store):
    with pytest.raises(InvalidEventError, match="must be a dict"):
        await SessionManager(store).save_session(ChatSession(KEY, ["hi"]))
    with pytest.raises(InvalidArgumentError, match="last_consolidated"):
        await SessionManager(store).save_session(ChatSession(KEY, last_consolidated=-1))
    with pytest.raises(InvalidArgumentError, match="max_messages"):
        ChatSession(KEY).get_history(-1)
    with pytest.raises(InvalidArgumentError, match="cache_size"):
        SessionManager(store, cache_size=-1)


@in_a_loop
@pytest.mark.files
async def test_redaction_covers_messages_extras_metadata_and_old_files(store):
    chats, secret = SessionManager(store, redact=redact_secrets), "sk-" + "A1" * 15
    put(chats, "irc_1.jsonl", old_lines(secret))
    session = await chats.get_or_create(KEY)
    session.add_message("user", secret, password="hunter2")
    session.metadata["note"] = secret
    await chats.save_session(session)
    size = log_size(chats)
    await chats.save_session(session)

    assert contents(await chats.get_or_create(KEY)) == ["[REDACTED]"] * 2
    assert not any(text in log_path(store, KEY).read_text() for text in (secret, "hunter2"))
    assert log_size(chats) == size


def test_a_window_never_starts_on_a_cut_off_result():
    session = ChatSession(KEY, [{"content": None}])
    session.add_message("assistant", None, tool_calls=[call("a"), call("b")], reasoning_content="hm")
    session.add_message("tool", {"n": 1}, tool_call_id="a", name="tide")
    session.add_message("tool", "B", tool_call_id="b")
    session.add_message("assistant", [{"type": "text", "text": "Done"}], tool_calls=None)

    assert [len(session.get_history(size)) for size in range(7)] == [0, 1, 1, 1, 4, 5, 5]
    assert session.get_history() == [
        {"role": "user", "content": ""},
        {"role": "assistant", "content": "", "tool_calls": [call("a"), call("b")]},
        {"role": "tool", "content": '{"n":1}', "tool_call_id": "a"},
        {"role": "tool", "content": "B", "tool_call_id": "b"},
        {"role": "assistant", "content": [{"type": "text", "text": "Done"}]},
    ]


def test_a_window_puts_results_after_their_calls_and_leaves_out_abandoned_calls():
    session = ChatSession(KEY)
    session.add_message("assistant", "", tool_calls=[call("crashed")])
    session.add_message("assistant", "", tool_calls=[call("a"), call("lost")])
    session.add_message("user", "impatient")
    session.add_message("tool", "A", tool_call_id="a")
    session.add_message("assistant", "", tool_calls=[call("running")])

    assert session.get_history() == [
        {"role": "assistant", "content": "", "tool_calls": [call("a")]},
        {"role": "tool", "content": "A", "tool_call_id": "a"},
        {"role": "user", "content": "impatient"},
        {"role": "assistant", "content": "", "tool_calls": [call("running")]},
    ]


@pytest.mark.parametrize("name", ["irc%3A1.jsonl", "irc_1.jsonl", "aXJjOjE.jsonl"])
@in_a_loop
@pytest.mark.files
async def test_an_old_file_is_taken_over_once_and_left_as_it_was(chats, name):
    put(chats, name, data := old_lines("old", last_consolidated=1))
    assert await chats.list_sessions() == [KEY]

    session = await started(chats, "new")

    assert (contents(session), session.metadata, session.last_consolidated) == (["old", "new"], {"old": True}, 1)
    assert await chats.list_sessions() == [KEY]
    await chats.delete_session(KEY)
    assert (await chats.list_sessions(), contents(await started(chats, "afresh"))) == ([], ["afresh"])
    assert read_file(fs_of(chats.store), chats.sessions_dir / name) == data


@pytest.mark.parametrize("key", ["a:b_c", "a:b:c"])
@in_a_loop
@pytest.mark.files
async def test_a_session_deleted_before_it_was_ever_loaded_stays_deleted(chats, key):
    put(chats, "a_b_c.jsonl", old_lines("old"))
    await chats.delete_session(key)

    later = SessionManager(chats.store)
    assert await later.list_sessions() == []
    assert [contents(await later.get_or_create(each)) for each in ("a:b_c", "a:b:c")] == [[], []]


@in_a_loop
@pytest.mark.files
async def test_keys_that_share_an_underscore_name_are_not_confused(chats):
    put(chats, "a_b_c.jsonl", old_lines("named", key="a_b:c"))
    put(chats, "d_e_f.jsonl", old_lines("unnamed"))
    put(chats, "g_h_i.jsonl", old_lines("before clawft copied it"))
    put(chats, "g%3Ah%3Ai.jsonl", old_lines("after"))
    await chats.delete_session("a:b_c")
    assert await chats.list_sessions() == ["a_b:c", "d:e_f", "g:h:i"]

    keys = ["a:b:c", "a_b:c", "d:e:f", "d:e_f", "g:h_i", "g:h:i"]
    found = [contents(await chats.get_or_create(key)) for key in keys]

    assert found == [[], ["named"], ["unnamed"], [], [], ["after"]]
    assert await chats.list_sessions() == ["a_b:c", "d:e:f", "g:h:i"]


@pytest.mark.parametrize("data", [b"", b"\xff\xfe not a session\n"])
@in_a_loop
@pytest.mark.files
async def test_an_unreadable_old_file_raises_until_it_is_deleted(chats, data):
    put(chats, "irc%3A1.jsonl", data)
    for attempt in (chats.get_or_create(KEY), chats.append_turn(KEY, "user", "x")):
        with pytest.raises(EventSinkError, match="irc%3A1"):
            await attempt
    assert KEY not in chats.store

    await chats.delete_session(KEY)
    assert contents(await started(chats, "afresh")) == ["afresh"]


@in_a_loop
@pytest.mark.files
async def test_a_bad_line_or_name_is_reported_and_costs_only_itself(chats, caplog):
    put(chats, "irc_1.jsonl", old_lines("kept") + b'{"content":"cut')
    put(chats, "%FF.jsonl", old_lines("lost"))
    put(chats, ".temporary.jsonl", old_lines("lost"))

    assert (await chats.list_sessions(), contents(await started(chats, "new"))) == ([KEY], ["kept", "new"])
    assert "line=3" in caplog.text
    assert "%FF.jsonl" in caplog.text


@in_a_loop
async def test_a_takeover_that_was_killed_is_done_again():
    survivors = []
    chats = SessionManager("/chats", fs=(fs := MemoryFileSystem()))
    put(chats, "irc_1.jsonl", old_lines("one", "two"))
    fs.before = lambda operation, path: operation == "write" and survivors.append(fs.after_kill())
    fs.max_write = 300
    await chats.load_session(KEY)
    fs.before = None

    assert len(survivors) > 5
    for survivor in survivors:
        async with SessionManager("/chats", fs=survivor) as later:
            assert contents(await started(later, "three")) == ["one", "two", "three"]


@pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not here")
@pytest.mark.parametrize("folder", ["clawft/sessions", "nanobot/0.1.3.post7", "nanobot/0.1.4.post6", "nanobot/0.3.5"])
@in_a_loop
@pytest.mark.files
async def test_the_samples_are_taken_over(root, folder):
    shutil.copytree(SAMPLES / folder, root)
    root.chmod(0o700)
    expected = json.loads((SAMPLES / folder).with_name("expected.json").read_bytes())["sessions"]
    here = {f["key"] or "telegram:garden_club": f for name, f in expected.items() if name.startswith(Path(folder).name)}

    async with SessionManager.with_dir(root) as chats:
        assert await chats.list_sessions() == sorted(here)
        for key, facts in here.items():
            session = await chats.load_session(key)
            found = len(session.messages), session.metadata, session.last_consolidated
            recovered = key == "cli:torn"  # a whole message shares the torn line, and clawft itself loses it
            assert found == (facts["messages"] + recovered, facts["metadata"], facts["last_consolidated"])


@in_a_loop
async def test_discovery_prefers_clawfts_folder_then_nanobots():
    home = Path.home()
    for folder in [".nanobot/sessions", ".nanobot/sessions/" + "a" * 32, ".nanobot/workspace/sessions"]:
        (home / folder).mkdir(parents=True)
        assert (await SessionManager.discover()).sessions_dir == home / folder
    (home / ".clawft/workspace/sessions").mkdir(parents=True)
    assert (await SessionManager.discover()).sessions_dir == home / ".clawft/workspace/sessions"

    created = (await SessionManager.discover("new")).sessions_dir
    assert (created, created.is_dir()) == (Path.cwd() / "new/.clawft/workspace/sessions", True)
    for name in "ab":
        Path("two/.nanobot/sessions", name * 32).mkdir(parents=True)
    with pytest.raises(EventSinkError, match="2 workspaces"):
        await SessionManager.discover("two")


@in_a_loop
@pytest.mark.files
async def test_a_cached_session_loses_the_message_that_a_repair_lost(store):
    chats = SessionManager(store)
    for text in ("one", "two", "three"):
        await chats.append_turn(KEY, "user", text)
    assert len((await chats.get_or_create(KEY)).messages) == 3
    await chats.close()
    log = store.session(KEY).session_dir / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"two"', b'"tw0"'))

    assert store.repair(KEY)

    for manager in (chats, SessionManager(store)):
        assert [each["content"] for each in (await manager.get_or_create(KEY)).messages] == ["one", "three"]
