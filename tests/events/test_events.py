import dataclasses
import enum
import inspect
import json
import math
import pickle
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import jsonschema
import pytest
from helpers import PROJECT, calling, log_path, meta_file, rewrite, stored, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.events.codec import EVENT_CLASSES, from_record, to_draft
from eventsink.schemas import schemas

SCHEMAS = PROJECT / "schemas"


def one_of_each():
    message, usage = calling("c1"), es.Usage(model="gpt-4o", input_tokens=5, output_tokens=2)
    blocks = [es.Text(text="a"), es.Thinking(thinking="b", signature="s"), es.Image(url="u"), es.Extension(name="x")]
    return [
        es.SessionStarted(goal="g", tags={"team": "a"}),
        es.SessionUpdated(name="n"),
        user(blocks, native={"raw": b"\xff"}),
        message,
        usage,
        es.UsageCorrection(usage_uuid=usage.uuid, output_tokens=3),
        es.RunningTotal(by_model={"m": es.ModelTotal(output_tokens=3, cost_usd="0.5")}),
        es.Interrupt(reason="approval", pending_tool_calls=message.tool_calls, state={"a": 1}),
        es.Approval(tool_call_id="c1", decision="approved", by="ops"),
        es.InterruptCleared(),
        es.ToolResult(tool_call_id="c1", content={"rows": 3}, audit=es.Audit(started_at=datetime.now(UTC))),
        es.CompactionBoundary(turn=1, kept_uuids=[message.uuid]),
        es.ContextSet(ranges=[(1, 4)]),
        es.StateSaved(key="k", value=[1]),
        es.StateDeleted(key="k"),
        es.ModelChange(to_model="m"),
        es.ThinkingLevelChange(to_level="high"),
        es.Label(text="here"),
        es.Custom(name="c", data=None),
        es.Repair(gaps=[es.Gap(start=0, end=0, line=1, reason="r")]),
        es.RequestPart(uuid="instructions:1", kind="instructions", value="Be brief."),
        es.ModelRequest(uuid="r", model="gpt-4o", instructions_uuid="instructions:1", context=[[0, 1]]),
        es.RequestDetails(request_uuid="r", model="gpt-4o", has_context=True),
        es.RequestProgress(request_uuid="r", text="Once", usage={"input_tokens": 5}),
        es.RequestFinished(request_uuid="r", status="error", error="ReadError"),
        es.SessionFinished(),
    ]


def round_trip(event):
    return from_record(json.loads(json.dumps(to_draft(event).fields, allow_nan=False, ensure_ascii=False).encode()))


def test_every_type_is_stored_read_back_and_fits_the_schemas(store, sink):
    events = one_of_each()
    sink.bus.emit("s", *events)
    sink.flush()

    assert {event.type for event in events} == set(EVENT_CLASSES)
    assert [(type(e), e.uuid) for e in store.session("s").events()] == [(type(e), e.uuid) for e in events]
    record_schema, event_schema = (json.loads(schemas()[f"{name}.schema.json"]) for name in ("record", "event"))
    jsonschema.validate(meta_file(store), json.loads(schemas()["meta.schema.json"]))
    records, new = jsonschema.Draft202012Validator(record_schema), jsonschema.Draft202012Validator(event_schema)
    assert all(map(records.is_valid, stored(store)))
    assert not records.is_valid(stored(store)[2] | {"role": 7})
    assert new.is_valid({"type": "message", "role": "user", "content": "hi"})
    assert not new.is_valid({"type": "message", "role": "user", "content": "hi", "seq": 1})


def test_the_committed_schemas_are_current():
    assert {path.name: path.read_text() for path in SCHEMAS.iterdir()} == schemas(), "run: make schemas"


@pytest.mark.parametrize("name", sorted(set(es.events.__all__) - {"Block", "SideEffect"}))
def test_a_public_event_class_or_function_explains_its_fields_or_arguments(name):
    value = getattr(es, name)
    if inspect.isfunction(value):
        expected = set(inspect.signature(value).parameters)
    else:
        shared = {"type", *es.Event.model_fields} if issubclass(value, es.Event) and value is not es.Event else {"type"}
        expected = set(value.model_fields) - shared

    assert {each for each in expected if f"{each}:" not in value.__doc__ and f"`{each}`" not in value.__doc__} == set()


def test_default_uuids_are_version_7_and_sort_by_time():
    uuids = [es.new_uuid() for _ in range(2000)]

    assert {(uuid.UUID(each).version, uuid.UUID(each).variant) for each in uuids} == {(7, uuid.RFC_4122)}
    assert len(set(uuids)) == 2000
    assert uuids[0] < uuids[-1]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: es.Message(role="user"), "content: field required"),
        (lambda: user("SECRET", contnet="SECRET"), "unknown field 'contnet'"),
        (lambda: user([{"type": "tool_use", "id": "SECRET"}]), "a block's type must be one of"),
        (lambda: user([{"type": "text", "text": ["SECRET"]}]), "content.0.text: input should be a valid string"),
        (lambda: user("SECRET", ts=datetime(2026, 1, 1)), "ts: input should have timezone"),  # noqa: DTZ001
        (lambda: user("SECRET", seq=4), "cannot set seq, more or hash"),
        (lambda: user("SECRET", more=True), "cannot set seq, more or hash"),
        (lambda: user("SECRET").replace(role=""), "role"),
        (lambda: es.Usage(input_tokens=-1), "input_tokens"),
        (lambda: es.Usage(prompt_tokens=1), "unknown field 'prompt_tokens'"),
        (lambda: es.Usage(output_tokens=1, reasoning_tokens=2), "part of output_tokens"),
        (lambda: es.Usage(cost_usd="NaN"), "cost_usd"),
        (lambda: es.Usage(cost_usd="1e-999999"), "cost_usd"),
        (lambda: es.ContextSet(ranges=[(5, 2)]), "first <= last"),
        (lambda: es.parse_event({"type": "mesage"}), "Unknown event type 'mesage'"),
        (lambda: to_draft(es.Event(type="usage")), "instance of Usage"),
    ],
)
def test_an_invalid_event_names_the_cause_and_not_the_content(build, cause):
    with pytest.raises(es.InvalidEventError, match=cause) as raised:
        build()

    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("text", ["nul\x00", "a\u2028b\u2029c\x85d", "\x1b[31m", "😀", "", "x" * 10_000_000], ids=len)
def test_awkward_text_is_stored_exactly(store, emit, text):
    emit("s", user(text), es.ToolResult(tool_call_id="c", content=text))

    assert [(event.content, event.altered) for event in store.session("s").context()] == [(text, None)] * 2
    assert len(stored(store)) == 3


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    token: str = dataclasses.field(default="hidden", repr=False)


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "substitute"),
    [
        ("a\ud800b", "a\\ud800b"),
        (math.nan, "NaN"),
        (-math.inf, "-Infinity"),
        (b"ok\xff", "ok\\xff"),
        ({1: "a", "1": "b"}, {"1_": "a", "1": "b"}),
        ({"\udc00": 1}, {"\\udc00": 1}),
        ({2, 1}, [1, 2]),
        (Decimal("1.50"), "1.50"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00+00:00"),
        (Colour.RED, "red"),
        (Point(1), {"x": 1}),
        (Unprintable(), "<Unprintable>"),
        (range(3), "range(0, 3)"),
        pytest.param(1 << 20_000, hex(1 << 20_000), id="huge"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_json_cannot_carry_gets_a_marked_substitute(store, emit, value, substitute):
    emit("s", es.ToolResult(tool_call_id="c", content=value), user([es.ToolCall(id="c", name="n", arguments=[value])]))

    result, message = store.session("s").context()
    assert (result.content, result.altered) == (substitute, True)
    assert (message.tool_calls[0].arguments, message.altered) == ([substitute], True)


@pytest.mark.parametrize(("content", "substitute"), [(b"\xff", "\\xff"), ("\ud800", "\\ud800")])
def test_message_content_gets_substitutes_too(store, emit, content, substitute):
    emit("s", user(content))

    assert [(event.content, event.altered) for event in store.session("s").context()] == [(substitute, True)]


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters() | st.sampled_from("\ud800\udc00\\$"))
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.datetimes()
    | st.uuids()
    | st.sampled_from(["$bytes", "$dict", "$str"])
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner) | st.frozensets(scalars),
    max_leaves=12,
)


@given(values)
def test_native_comes_back_exactly(value):
    event = round_trip(user(native=[value, {"$bytes": value}]))

    assert event.native == [value, {"$bytes": value}]
    assert type(event.native[0]) is type(value)
    assert not event.altered


def test_native_keeps_nan_and_marks_an_object_that_has_no_way_back():
    assert math.isnan(round_trip(user(native=math.nan)).native)
    event = round_trip(user(native={"point": Point(1), "raw": b"\x00"}))
    assert (event.native, event.altered) == ({"point": {"x": 1}, "raw": b"\x00"}, True)


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@pytest.mark.parametrize("field", ["data", "native"])
def test_nesting_is_limited_to_128_levels(store, emit, field):
    emit("s", es.Custom(name="deep", **{field: nested(127)}))
    loop = []
    loop.append(loop)

    for value in (nested(128), nested(5000), loop):
        with pytest.raises(es.RecordTooLargeError, match="128"):
            emit("s", es.Custom(name="deep", **{field: value}))
    assert getattr(store.session("s").events()[-1], field) == nested(127)


def test_an_oversize_record_is_refused_with_its_whole_batch(store, emit):
    emit("s", user("before"))
    before = log_path(store).read_bytes()

    with pytest.raises(es.RecordTooLargeError, match="64 MiB"):
        emit("s", user("small"), user("x" * 64 * 2**20))

    assert log_path(store).read_bytes() == before
    emit("s", user("after"))
    assert [(event.msg_id, event.text) for event in store.session("s").context()] == [
        ("msg_001", "before"),
        ("msg_002", "after"),
    ]


def test_times_are_stored_in_utc_with_six_digits(store, emit):
    emit("s", user(ts=datetime(2026, 1, 1, 9, tzinfo=timezone(timedelta(hours=9)))))

    assert stored(store)[1]["ts"] == "2026-01-01T00:00:00.000000Z"


def test_unknown_types_fields_and_blocks_survive_reading_and_copying(store, sink):
    sink.bus.emit("s", user())
    store.close()
    header, message = stored(store)
    block = {"type": "hologram", "depth": 3, "gone": None}
    newer = [
        message | {"mood": None, "content": [block]},
        {"type": "dream", "uuid": "u", "ts": header["ts"], "of": [1]},
    ]
    rewrite(store, [header, *newer])

    sink.bus.emit("copy", *store.session("s").events())

    assert isinstance(store.session("s").events()[2], es.UnknownEvent)
    _, copied_message, dream = stored(store, "copy")
    assert (copied_message["mood"], copied_message["content"], dream["of"]) == (None, [block], [1])
    assert store.session("copy").verify().ok


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(es.SessionLockedError("s", 7, "host")))

    assert (error.pid, str(error)) == (7, str(es.SessionLockedError("s", 7, "host")))


def test_importing_eventsink_loads_nothing_heavy():
    code = "import sys, eventsink; eventsink.EventStore; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"tantivy", "typer", "rich", "genai_prices", "structlog", "agents"} & set(loaded)
