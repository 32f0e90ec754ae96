import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from blake3 import blake3
from helpers import assistant, calling, eventually, meta_file, stored, texts, user

import eventsink as es

READ = {"name": "read", "description": "Read", "parameters": {"type": "object", "properties": {"a": 1, "b": 2}}}
SHELL = es.ToolSpec(name="shell", description="Run", parameters={"type": "object"})


@pytest.fixture
def create(root, tmp_path):
    def create(tools=(), preset=None, **options):
        workspace = tmp_path / "My Gärden"
        return es.SessionWriter.create_with_tools(
            workspace, "goal", "gpt-4o", "openai", tools, preset, root=root, **options
        )

    return create


def test_create_records_the_run_and_leaves_the_workspace_alone(root, store, tmp_path):
    with es.SessionWriter.create(tmp_path / "My Gärden", "goal", "gpt-4o", "openai", root=root) as writer:
        meta = meta_file(store, writer.session_id)

    assert re.fullmatch(r"\d{8}-\d{6}-my-garden-[0-9a-f]{8}", writer.session_id)
    assert writer.session_dir == root / "sessions" / writer.session_id
    assert (writer.message_count, writer.last_uuid) == (0, None)
    assert (meta["goal"], meta["model"], meta["provider"], meta["status"]) == ("goal", "gpt-4o", "openai", "active")
    assert (meta["workspace"], meta["tool_registry_hash"]) == (str(tmp_path / "My Gärden"), None)
    assert not (tmp_path / "My Gärden").exists()


def test_two_sessions_in_one_second_stay_apart_and_a_taken_id_is_refused(create):
    with create() as first, create() as second:
        assert first.session_id != second.session_id
    with pytest.raises(es.SessionExistsError):
        create(session_id=first.session_id)


def test_the_tool_hash_ignores_key_and_tool_order(create):
    reordered = {
        "parameters": {"properties": {"b": 2, "a": 1}, "type": "object"},
        "description": "Read",
        "name": "read",
    }
    as_openai = {"type": "function", "function": READ}
    as_anthropic = {"name": "read", "description": "Read", "input_schema": READ["parameters"]}
    table = (
        b'{"read":{"description":"Read","parameters":{"properties":{"a":1,"b":2},"type":"object"}},'
        b'"shell":{"description":"Run","parameters":{"type":"object"}}}'
    )

    for tools in ([READ, SHELL], [SHELL, reordered], [as_openai, SHELL], [as_anthropic, SHELL]):
        with create(tools, "deepseek") as writer:
            meta = writer.reader.meta
        assert (meta.tool_registry_hash, meta.preset) == (blake3(table).hexdigest(), "deepseek")
    with pytest.raises(es.InvalidArgumentError, match="named 'read'"):
        create([READ, READ | {"description": "other"}])


def test_append_numbers_and_chains_messages(create):
    with create() as writer:
        first = writer.append(user("a"))
        second = writer.append(assistant("b"))
        branch = writer.append(assistant("c"), parent_uuid_override=first)
        writer.write_compact_boundary(1, 3, branch, kept_uuids=[second])
        assert (writer.message_count, writer.last_uuid) == (3, branch)
        writer.append(user("d"))

    messages = writer.reader.events(types=es.Message)
    assert [message.parent_uuid for message in messages] == [None, first, first, branch]
    assert [message.msg_id for message in messages] == ["msg_001", "msg_002", "msg_003", "msg_004"]
    assert texts(writer.reader.context()) == ["c", "b", "d"]


def test_audits_belong_to_tool_results(create):
    with create() as writer:
        writer.append(calling("c"))
        failed = es.ToolResult(tool_call_id="c", content="no", is_error=True)
        uuid = writer.append_with_audit(failed, es.Audit(side_effect="mutating", error="é" * 900))
        writer.append_with_audit(user(), None)
        with pytest.raises(es.InvalidEventError, match="Only a ToolResult"):
            writer.append_with_audit(user(), es.Audit())

    audit = writer.reader.get(uuid).audit
    assert (audit.exit_status, audit.side_effect, audit.error) == ("error", "mutating", "é" * 900)


def test_prompts_and_the_name(create):
    with create() as writer:
        writer.append(es.Message(role="system", content="rules"))
        writer.append(user("😀" * 300))
        writer.append(user([es.Text(text="latest"), es.Image(url="u")]))
        writer.append(user("a summary", synthetic=True))
        meta = writer.reader.meta
        assert (meta.first_prompt, meta.last_prompt, meta.name) == ("😀" * 200, "latest", "😀" * 60)
        writer.set_name("chosen")
        assert writer.reader.meta.name == "chosen"


def test_cost_counts_once_across_finishes_and_reopens(create, store):
    with create(session_id="s") as writer:
        uuid = writer.append(assistant(), usage=es.Usage(input_tokens=1000, output_tokens=100))
        writer.finish("success")
        writer.finish("completed")
    assert (meta_file(store)["status"], stored(store)[2]["message_uuid"]) == ("completed", uuid)

    with es.SessionWriter.open_existing(writer.session_dir) as again:
        assert (again.reader.meta.status, again.message_count, again.last_uuid) == ("active", 1, uuid)
        again.append(assistant(), usage=es.Usage(input_tokens=1000, output_tokens=100))

    assert again.reader.context()[-1].msg_id == "msg_002"
    assert again.reader.meta.cost.cost_usd == Decimal("0.007")
    assert meta_file(store)["cost"] == meta_file(store)["cost_by_model"]["gpt-4o"]


def test_a_finished_writer_still_appends_and_a_closed_one_does_not(create):
    with create() as writer:
        writer.finish("crashed")
        writer.append(user())
        assert writer.reader.meta.status == "active"
    writer.close()

    with pytest.raises(es.WriterClosedError):
        writer.append(user())


def test_a_second_writer_is_refused_with_the_holder(create):
    with create() as writer, pytest.raises(es.SessionLockedError) as raised:
        es.SessionWriter.open_existing(writer.session_dir)

    assert (raised.value.pid, raised.value.host) == (os.getpid(), socket.gethostname())
    es.SessionWriter.open_existing(writer.session_dir).close()


def test_a_dropped_writer_lets_go(create):
    folder = create().session_dir

    with es.SessionWriter.open_existing(folder) as writer:
        assert writer.reader.verify().ok


def test_opening_what_is_not_a_session_creates_nothing(root, tmp_path):
    with pytest.raises(es.SessionNotFoundError):
        es.SessionWriter.open_existing(root / "sessions" / "nope")
    with pytest.raises(es.InvalidArgumentError, match="not a session folder"):
        es.SessionWriter.open_existing(tmp_path)
    assert not root.exists()


def test_threads_share_a_writer(create):
    with create() as writer, ThreadPoolExecutor(4) as threads:
        uuids = list(threads.map(lambda number: writer.append(user(str(number))), range(1200)))

    context = writer.reader.context()
    assert {event.uuid for event in context} == set(uuids)
    assert [event.parent_uuid for event in context[1:]] == [event.uuid for event in context[:-1]]
    assert context[-1].msg_id == "msg_1200"


def test_meta_follows_without_a_flush(create, store):
    with create(session_id="s") as writer:
        writer.append(user())

        eventually(lambda: meta_file(store)["message_count"] == 1)


@pytest.mark.parametrize("uuid", ["own-id", es.new_uuid()], ids=["own", "uuid7"])
def test_a_resent_event_is_stored_once_also_after_a_restart(store, emit, uuid):
    def events():
        audit = es.Audit()
        return [
            es.SessionStarted(uuid=f"{uuid}-0", goal="g"),
            calling("c", uuid=uuid),
            es.Usage(uuid=f"{uuid}-1", model="gpt-4o", input_tokens=10, request_id="same"),
            es.Usage(uuid=f"{uuid}-2", model="gpt-4o", input_tokens=10, request_id="same"),
            es.UsageCorrection(uuid=f"{uuid}-3", usage_uuid=f"{uuid}-1", output_tokens=1),
            es.ToolResult(uuid=f"{uuid}-4", tool_call_id="c", audit=audit),
            es.CompactionBoundary(uuid=f"{uuid}-5", kept_uuids=[uuid]),
            es.ContextSet(uuid=f"{uuid}-6", remove=[uuid]),
        ]

    emit("s", *events(), *events())
    first = stored(store)
    emit("s", *events())
    store.close()
    emit("s", *events())
    emit("s", *store.session("s").events())

    assert stored(store) == first
    assert (len(first), store.session("s").meta.cost.requests) == (8, 2)


@pytest.mark.parametrize(
    "change", [{"content": "other"}, {"agent": "x"}, {"parent_uuid": "p"}, {"ts": "2020-01-01T00:00:00Z"}]
)
def test_the_same_uuid_with_other_content_is_an_error(store, emit, change):
    original = user()
    emit("s", original)

    with pytest.raises(es.UuidConflictError, match=original.uuid):
        emit("s", user("new"), original.replace(**change))
    assert texts(store.session("s").context()) == ["hi"]


def test_every_old_uuid_is_found_in_a_long_log(store, emit):
    events = [user("x" * 20_000) for _ in range(400)]
    for event in events[::2] + events[1::2]:
        emit("s", event)

    for event in events[::-37]:
        store.close()
        emit("s", event)
    assert store.session("s").meta.message_count == 400


def test_starting_a_session_again_updates_it(store, emit):
    emit("s", es.SessionStarted(goal="first"), es.SessionFinished())
    emit("s", es.SessionStarted(model="m"))

    meta = store.session("s").meta
    assert (meta.goal, meta.model, meta.status, stored(store)[-1]["type"]) == (
        "first",
        "m",
        "active",
        "session_updated",
    )


def test_a_retried_append_is_charged_once_and_a_status_is_checked(create):
    with create() as writer:
        for _ in range(2):
            writer.append(assistant(uuid="m1"), usage=es.Usage(input_tokens=1))
        with pytest.raises(es.InvalidArgumentError, match="not a status"):
            writer.finish("complete")

    assert writer.reader.meta.cost.requests == 1


def test_only_a_declared_model_is_assumed(store, emit):
    emit("s", es.Usage(model="gpt-4o-mini"), es.Usage())
    emit(
        "s",
        es.SessionUpdated(model="claude-haiku-4-5", provider="anthropic"),
        es.ModelChange(to_model="gpt-4o"),
        es.Usage(),
    )

    usages = store.session("s").events(types=es.Usage)
    assert [(usage.model, usage.provider) for usage in usages[1:]] == [(None, None), ("gpt-4o", "openai")]
