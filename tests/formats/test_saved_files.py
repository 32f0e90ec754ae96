"""A file as people save it gives the clean file's result, or a message that names the cause."""

import json
import shutil
from dataclasses import asdict
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from claude_code_files import Transcript
from helpers import SAMPLES, assistant, log_path, needs_samples, stored, texts, user

import eventsink as es
from eventsink.formats import formats
from eventsink.session.seals import read_seals

SAID = "café, 日本"
FOLDER = "my files é 日本"
NOON = "2026-03-01T12:00:00Z"
WRITTEN_HERE = ("claude-code", "codex", "eventsink", "recursive", "swink", "clawft", "nanobot")
IN_DATABASES = ("opencode", "kilo", "goose", "hermes", "openclaw")

UTF8_FORMS = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
UTF16_FORMS = {
    "powershell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
FORMS = UTF8_FORMS | UTF16_FORMS
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0"}
MACHINES = {
    "ascii": ASCII | {"TZ": "Pacific/Kiritimati"},
    "latin-1": ASCII | {"PYTHONIOENCODING": "latin-1", "TZ": "America/St_Johns"},
}

PRICES = '# Tarif négocié\n[models."modèle"]\nsince = 2026-03-01\ninput = 2.5\noutput = 10\n'
USAGE = {"model": "modèle", "input_tokens": 1200, "output_tokens": 40, "ts": "2026-03-01T00:00:00Z"}
COST = Decimal("0.0034")


def lines(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


EVENTS = lines({"type": "message", "role": "user", "content": SAID, "ts": NOON}, {"type": "usage"} | USAGE)


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("form", UTF8_FORMS)
def test_event_lines_and_prices(cli, store, root, form):
    save(root / "prices.toml", FORMS[form](PRICES))
    cli("record", "s", save(Path(FOLDER, "events.jsonl"), FORMS[form](EVENTS)))

    assert (texts(store.session("s").context()), store.session("s").meta.cost.cost_usd) == ([SAID], COST)


def test_event_lines_that_were_joined_or_end_in_a_bare_cr(cli, store):
    cli("record", "s", stdin=FORMS["bom"](EVENTS) + FORMS["bom"](EVENTS.replace("\n", "\r")))

    assert texts(store.session("s").context()) == [SAID, SAID]


@pytest.mark.parametrize("form", UTF16_FORMS)
def test_utf16_events_prices_and_seals_are_refused_by_name(cli, store, root, form):
    assert "line 1: It is not UTF-8 text" in cli("record", "s", stdin=FORMS[form](EVENTS), status=1).stderr
    assert "s" not in store
    save(root / "prices.toml", FORMS[form](PRICES))
    assert "it is not UTF-8 text" in cli("record", "s", stdin=EVENTS, status=1).stderr
    with pytest.raises(es.EventSinkError, match="not UTF-8"):
        read_seals(save(Path("seals"), FORMS[form](lines(asdict(store.seal("s"))))))


def test_a_line_that_is_not_text_is_named_and_costs_only_itself(cli, store):
    data = EVENTS.encode() + EVENTS.splitlines()[1].encode("cp1252")

    assert "line 3: It is not UTF-8 text" in cli("record", "s", stdin=data, status=1).stderr
    assert [record["type"] for record in stored(store)] == ["session_started", "message", "usage"]


def test_prices_in_another_encoding_are_named_and_nothing_is_mispriced(cli, store, root):
    save(root / "prices.toml", PRICES.encode("cp1252"))

    assert "it is not UTF-8 text. Save it as UTF-8." in cli("record", "s", stdin=EVENTS, status=1).stderr
    assert store.session("s").meta.cost.unpriced_requests == 1


@pytest.mark.parametrize("form", UTF8_FORMS)
def test_seal_files(store, emit, form):
    emit(SAID, user())
    seal = store.seal(SAID)

    assert read_seals(save(Path(FOLDER, "seals"), FORMS[form](lines(asdict(seal)) * 2))) == [seal, seal]
    assert read_seals(save(Path(FOLDER, "joined"), FORMS["bom"](lines(asdict(seal))) * 2)) == [seal, seal]


def write_source(format, folder):
    """A session of two messages, the first at noon UTC."""
    other = es.EventStore(folder if format == "eventsink" else "other")
    with es.SessionPersistenceSink(other, strict=True) as sink:
        sink.bus.emit("s", user(SAID, ts=NOON), assistant("hello", ts=NOON))
    other.close()
    if format == "claude-code":
        transcript = Transcript()
        transcript.user(SAID, timestamp=NOON)
        transcript.reply("m1", "hello")
        save(folder / f"{transcript.session}.jsonl", lines(*transcript.lines).encode())
    elif format == "codex":
        entries = [
            ("session_meta", {"id": "s", "timestamp": NOON, "cwd": "/srv/app", "cli_version": "0.90.0"}),
            ("response_item", {"type": "message", "role": "user", "content": [{"type": "input_text", "text": SAID}]}),
            (
                "response_item",
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "hello"}]},
            ),
        ]
        rollout = lines(*({"timestamp": NOON, "type": kind, "payload": payload} for kind, payload in entries))
        save(folder / "rollout.jsonl", rollout.encode())
    elif format == "nanobot":
        in_paris = "2026-03-01T13:00:00"
        header = {"_type": "metadata", "key": "cli:s", "created_at": in_paris, "updated_at": in_paris}
        said = [{"role": "user", "content": SAID}, {"role": "assistant", "content": "hello"}]
        save(folder / "cli_s.jsonl", lines(header, *(each | {"timestamp": in_paris} for each in said)).encode())
    elif format != "eventsink":
        folder.mkdir(parents=True)
        es.export_session(other, "s", format, folder)


def saved_source(format, form, folder=Path(FOLDER)):
    write_source(format, folder)
    for file in folder.rglob("*.json*"):
        file.write_bytes(FORMS[form](file.read_text("utf-8")))
    return folder


def assert_holds_the_source(store, session_id):
    context = store.session(session_id).context()
    assert (texts(context), context[0].ts) == ([SAID, "hello"], datetime(2026, 3, 1, 12, tzinfo=UTC))


@pytest.mark.parametrize("form", UTF8_FORMS)
@pytest.mark.parametrize("format", sorted(set(WRITTEN_HERE) - {"eventsink"}))
def test_each_import_format(store, format, form):
    report = es.import_sessions(store, saved_source(format, form), tz="Europe/Paris")

    assert (report.bad_lines, report.failed) == ([], [])
    assert_holds_the_source(store, *report.imported)


@needs_samples
@pytest.mark.parametrize("format", sorted(formats().keys() - {*WRITTEN_HERE, *IN_DATABASES}))
def test_each_coding_agents_samples(format):
    def imported(form):
        folder = shutil.copytree(SAMPLES / "coding-agents" / format / "home", form, copy_function=shutil.copyfile)
        for file in (*Path(folder).rglob("*.json"), *Path(folder).rglob("*.jsonl")):
            file.write_bytes(FORMS[form](file.read_text("utf-8")))
        store = es.EventStore(f"{form} root")
        assert es.import_sessions(store, folder).ok
        return {m.id: (m.name, m.workspace, m.cost, texts(store.session(m.id).context())) for m in store.sessions()}

    clean, *others = map(imported, UTF8_FORMS)

    assert clean
    assert others == [clean] * len(others)


def add_mac_metadata(folder):
    for path in list(Path(folder).rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(100))


@needs_samples
@pytest.mark.parametrize("program", ["claude-code", "codex", "coding-agents/qwen", "coding-agents/gemini"])
def test_samples_in_an_archive_from_a_mac(program):
    def imported(store):
        report = es.import_sessions(store, folder)
        return report.bad_lines, report.failed, {meta.id: meta.event_counts for meta in store.sessions()}

    folder = shutil.copytree(SAMPLES / program, "copy", copy_function=shutil.copyfile)
    clean = imported(es.EventStore("clean"))
    add_mac_metadata(folder)

    assert imported(es.EventStore("from a mac")) == clean


def test_a_macs_metadata_is_neither_a_subagent_nor_a_tools_output(store):
    main, subagent = Transcript(), Transcript(agent="a1", start=10)
    main.user(SAID), subagent.reply("m9", "found it")
    main.write(), subagent.write(), main.write(f"{main.session}/tool-results/c1.txt", b"all of it")
    add_mac_metadata("claude")

    assert es.import_sessions(store, "claude").bad_lines == []
    assert [each.data["file"] for each in store.session(main.session).events(types=es.Custom)] == ["c1.txt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("s.messages.json", {"version": 1, "agent": "lead", "sessionId": "s"}, {"role": "user"}),
        ("session-s.json", {"sessionId": "s", "projectHash": "p"}, {"type": "user", "timestamp": NOON}),
    ],
    ids=["cline", "gemini"],
)
def test_a_document_whose_keys_were_sorted(store, name, header, message, encoding):
    document = header | {"messages": [message | {"id": "m", "content": SAID}]}
    save(Path(FOLDER, name), json.dumps(document, sort_keys=True).encode(encoding))

    assert es.import_sessions(store, FOLDER).ok
    assert texts(store.session("s").context()) == [SAID]


@pytest.mark.parametrize("form", UTF16_FORMS)
@pytest.mark.parametrize("format", WRITTEN_HERE)
def test_utf16_lines_are_refused_whole(store, format, form):
    report = es.import_sessions(store, saved_source(format, form))

    (failure,) = report.failed
    assert "it is UTF-16 text, so save it as UTF-8" in failure.error
    assert (report.bad_lines, list(store.sessions())) == ([], [])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("crlf", "its lines end in CRLF"),
        ("bom", "byte-order mark"),
        ("blank lines", "line 1, offset 0: the line is not a record"),
        ("no last newline", "meta.json says that it reached 3"),
    ],
)
def test_another_root_that_was_saved_again_is_refused_since_its_bytes_are_hashed(store, form, cause):
    (failure,) = es.import_sessions(store, saved_source("eventsink", form)).failed

    assert cause in failure.error


def test_another_root_may_be_under_any_name(store):
    assert es.import_sessions(store, saved_source("eventsink", "clean")).ok
    assert log_path(store).read_bytes() == Path(FOLDER, "sessions/s/events.jsonl").read_bytes()


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_locale_and_time_zone_change_nothing(cli, store, root, machine):
    save(root / "prices.toml", PRICES.encode())
    cli("record", "typed", save(Path(FOLDER, "events"), EVENTS.encode()), env=machine)
    assert "2026-03-01,modèle,1,0,0,1200" in cli("cost", "--by", "day,model", "--csv", env=machine).stdout
    assert store.session("typed").meta.cost.cost_usd == COST

    seals = save(Path(FOLDER, "seals"), cli("seal", env=machine).stdout.encode())
    assert "ok; seals cover 3 records" in cli("verify", "--seal", seals, env=machine).stdout

    for format in WRITTEN_HERE:
        write_source(format, Path(FOLDER, format))
        shutil.rmtree("other", ignore_errors=True)
    imported = json.loads(cli("import", FOLDER, "--tz", "Europe/Paris", "--json", env=machine).stdout)["imported"]
    said = [event for name in imported for event in store.session(name).events() if getattr(event, "text", "") == SAID]
    assert [event.ts for event in said] == [datetime(2026, 3, 1, 12, tzinfo=UTC)] * len(WRITTEN_HERE)


def test_an_ascii_locale_gets_plain_marks_and_no_silent_miss(cli, emit):
    emit("s", user(SAID))

    shown = cli("show", "s", env=ASCII).stdout
    assert "-- turn 1 --" in shown
    assert r"caf\xe9, \u65e5\u672c" in shown
    assert "PYTHONUTF8=1" in cli("search", "café", env=ASCII, status=2).stderr
