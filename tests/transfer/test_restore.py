"""Restored files equal the program's own, harm nothing that is there, and add nothing when they are imported."""

import json
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from helpers import SAMPLES, needs_samples

from eventsink import Custom, EventSinkError, EventStore, Message, import_sessions, map_text, restore_session
from eventsink.transfer.missing_entries import MissingEntries

PROGRAMS = {
    "claude-code": ("claude-code/projects", ".claude/projects"),
    "codex": ("codex/sessions", ".codex/sessions"),
    "gemini": ("coding-agents/gemini/home/.gemini/tmp", ".gemini/tmp"),
    "pi": ("coding-agents/pi/home/.pi/agent/sessions", ".pi/agent/sessions"),
}
CODEX_FORK, CODEX_BASE = "01a2aeea-b6b2-71c3-bf4b-1c4e9590a517", "01a2aeea-af1e-78d0-8075-54bc85c48570"
SESSION = "5c92473b-d682-4493-9244-39a90020ac8f"
each_program = pytest.mark.parametrize("program", PROGRAMS)


def places(program):
    sample, folder = PROGRAMS[program]
    return SAMPLES / sample, Path.home() / folder


def files_in(folder):
    """Codex names its files by local time, so that part of each name is dropped."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return {re.sub(r".*rollout-.{20}", "", str(path.relative_to(folder))): path.read_bytes() for path in found}


def write_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def claude_file(text="Hello", cwd="/srv/shop", **fields):
    line = {"type": "user", "uuid": "u1", "sessionId": SESSION, "timestamp": "2026-01-01T00:00:00.000Z", "cwd": cwd}
    return write_lines(Path("in", f"{SESSION}.jsonl"), line | {"message": {"role": "user", "content": text}} | fields)


def gemini_file(project, session_id="s1", at="2026-01-01T00:00:00.000Z"):
    notice = {"output": f"Output too large. For full output see: /old/tool-outputs/session-{session_id}/shell_1.txt"}
    call = {"id": "c1", "name": "shell", "args": {}, "status": "success"}
    call["result"] = [{"functionResponse": {"id": "c1", "name": "shell", "response": notice}}]
    write_lines(
        project / "chats" / f"session-{at[:16].replace(':', '-')}-s1.jsonl",
        {"sessionId": session_id, "projectHash": "abc", "startTime": at},
        {"id": "r1", "timestamp": at, "type": "gemini", "content": "", "model": "gemini-2.5-pro", "toolCalls": [call]},
    )
    (project / ".project_root").write_text(f"/srv/{project.name}")


@needs_samples
@each_program
def test_restored_files_equal_the_originals_and_an_import_adds_nothing(store, program):
    sample, folder = places(program)
    sessions = import_sessions(store, sample, pack=True).imported
    assert all(restore_session(store, each).ok for each in sessions)

    assert files_in(folder) == files_in(sample)
    assert {path.stat().st_mode & 0o077 for path in Path.home().rglob("*")} == {0}
    assert import_sessions(store).events == 0
    assert restore_session(store, sessions[0]).written == []


@needs_samples
@each_program
def test_a_redacted_session_is_restored_with_a_warning_and_doubles_nothing(store, program):
    def redact(event):
        return map_text(event, lambda text: re.sub(r"(?<= )(the|case|a)(?= )", "[REDACTED]", text))

    sessions = import_sessions(store, places(program)[0], redact=redact).imported
    warnings = [warning for each in sessions for warning in restore_session(store, each).warnings]

    assert any("redacted" in warning for warning in warnings)
    assert import_sessions(store).events == 0
    assert import_sessions(store, places(program)[0], redact=redact).events == 0


@needs_samples
@each_program
def test_a_session_of_usage_alone_is_refused(store, cli, program):
    session_id = import_sessions(store, places(program)[0], usage_only=True).imported[0]

    assert "only its usage is stored" in cli("restore", session_id, status=1).stderr
    assert list(Path.home().iterdir()) == []


def test_a_recorded_session_is_refused(store, cli):
    cli("record", "mine", stdin=Message(role="user", content="Hello").model_dump_json(exclude_none=True))

    assert "not imported from one of claude-code, codex, gemini, pi" in cli("restore", "mine", status=1).stderr


@needs_samples
@pytest.mark.parametrize(
    ("program", "session_id", "other"),
    [
        ("codex", "01a2aeea-bcb0-7e41-97cb-f8a567170449", "01a2aeea-bd72-7191-b766-8af30eba41da"),
        ("codex", "01a2aee9-60aa-7b51-bbf7-f78fe22c5fc0", None),
        ("codex", CODEX_FORK, CODEX_BASE),
        ("gemini", "affda8b6-44ee-4a2a-891f-eeba61bac8da", "f94da899-cac4-4c14-9044-1a014da28f3a"),
    ],
    ids=["subagent", "but no fork", "base", "gemini"],
)
def test_subagents_and_continued_history_come_along(store, program, session_id, other):
    sample, folder = places(program)
    import_sessions(store, sample)
    restore_session(store, session_id)

    assert files_in(folder).items() <= files_in(sample).items()
    assert set(import_sessions(EventStore("second"), folder).imported) == {session_id, other} - {None}


@needs_samples
def test_a_codex_fork_brings_the_start_of_a_parent_that_the_store_lacks(store):
    sample, folder = places("codex")
    import_sessions(store, next(sample.rglob(f"*{CODEX_FORK}*")))
    restore_session(store, CODEX_FORK)

    assert files_in(folder)[f"{CODEX_BASE}.jsonl"] == files_in(sample)[f"{CODEX_BASE}.jsonl"][:21633]


@needs_samples
def test_a_reverted_codex_thread_keeps_its_chain_of_files(store):
    sample, folder = places("codex")
    first, middle, last = next(sample.rglob(f"*{CODEX_BASE}*")), CODEX_FORK, CODEX_FORK.replace("b6b2", "c6b2")
    header = json.loads(first.read_text().splitlines()[0])
    Path("in").mkdir()
    shutil.copy(first, "in")
    for own, base, start in ((middle, CODEX_BASE, 20), (last, middle, 22)):
        at = {"timestamp": f"2026-12-26T00:00:{start}.000Z"}
        details = header["payload"] | {"history_base": {"thread_id": base, "end_ordinal_exclusive": start}}
        said = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"Try {start}"}]}
        write_lines(
            Path("in", f"{first.stem}_{own}.jsonl"),
            header | at | {"ordinal": start, "payload": details},
            at | {"ordinal": start + 1, "type": "response_item", "payload": said},
        )
    import_sessions(store, "in")
    before = store.session(CODEX_BASE).context(), store.session(CODEX_BASE).meta.cost

    assert len(restore_session(store, CODEX_BASE).written) == 3
    assert {f"{CODEX_BASE}.jsonl", f"{CODEX_BASE}_{middle}.jsonl"} < files_in(folder).keys()
    import_sessions(store)
    assert (store.session(CODEX_BASE).context(), store.session(CODEX_BASE).meta.cost) == before


@needs_samples
def test_a_thread_that_codex_has_archived_gets_no_second_file(store):
    first = next(places("codex")[0].rglob(f"*{CODEX_BASE}*"))
    (archive := Path.home() / ".codex" / "archived_sessions").mkdir(parents=True)
    path = shutil.copy(first, archive)
    import_sessions(store)

    report = restore_session(store, CODEX_BASE)

    assert (report.written, report.unchanged) == ([], [path])


@needs_samples
def test_geminis_folder_of_another_workspace_is_not_taken(store):
    sample, folder = places("gemini")
    (folder / "shop-api").mkdir(parents=True)
    (folder / "shop-api" / ".project_root").write_text("/home/dev/shop")
    restore_session(store, import_sessions(store, sample).imported[0])

    assert files_in(folder / "shop-api") == {".project_root": b"/home/dev/shop"}
    assert (folder / "shop-api-1" / ".project_root").read_text() == "/home/dev/shop-api"


def test_geminis_large_outputs_are_archived_and_restored(store):
    gemini_file(project := Path("in/shop"))
    (outputs := project / "tool-outputs" / "session-s1").mkdir(parents=True)
    contents = {"shell_1.txt": b"every line\n", "unnamed.bin": b"\xff\0"}
    for name, content in contents.items():
        (outputs / name).write_bytes(content)
    (outputs / "link.txt").symlink_to((project / ".project_root").absolute())
    import_sessions(store, project, pack=True)

    restore_session(store, "s1")

    assert files_in(places("gemini")[1] / "shop" / "tool-outputs" / "session-s1") == contents
    notes = [each.data for each in store.session("s1").events(types=Custom) if each.name == "gemini.tool-output"]
    assert [each.get("tool_call_id") for each in notes] == ["c1", None]
    assert import_sessions(store).events == 0
    assert store.session("s1").meta.status == "interrupted"


def test_geminis_session_id_cannot_name_another_folder_of_outputs(store):
    gemini_file(project := Path("in/shop"), "s1/../../private")
    for folder in ("tool-outputs/session-s1", "private"):
        (project / folder).mkdir(parents=True)
    (project / "private" / "shell_1.txt").write_text("Not an output")

    (session_id,) = import_sessions(store, project).imported

    assert "Not an output" not in str(list(store.session(session_id)))


@pytest.mark.parametrize("days", [29, 31])
def test_a_session_that_gemini_would_delete_again_gets_a_warning(store, days):
    gemini_file(Path("in/shop"), at=f"{datetime.now(UTC) - timedelta(days=days):%Y-%m-%dT%H:%M:%S}.000Z")
    import_sessions(store, "in")

    assert any("clean-up" in each for each in restore_session(store, "s1").warnings) == (days > 30)


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda data: data + b'{"type":"newer"}\n', "unchanged"),
        (lambda data: json.dumps(json.loads(data)).encode() + b"\r\n", "unchanged"),
        (lambda data: data.replace(b"Hello", b"Hi"), "kept"),
        (lambda data: data[:30], "written"),
    ],
    ids=["continued", "respelt", "different", "cut short"],
)
def test_a_file_is_replaced_only_if_it_is_the_start_of_the_restored_one(store, cli, change, outcome):
    import_sessions(store, claude_file("Hello \ud83d"))
    path = Path(*restore_session(store, SESSION).written)
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    os.utime(path, (0, 0))

    report = json.loads(cli("restore", SESSION, "--json", status=int(outcome == "kept")).stdout)

    assert report[outcome] == [str(path)]
    assert path.read_bytes() == (whole if outcome == "written" else change(whole))
    assert json.loads(whole)["message"]["content"] == "Hello \ud83d"


@pytest.mark.parametrize("link", ["-srv-shop", f"-srv-shop/{SESSION}.jsonl", f"-srv-shop/{SESSION}/tool-results"])
def test_no_link_is_followed_out_of_the_folder(store, tmp_path, link):
    (outputs := Path("in", SESSION, "tool-results")).mkdir(parents=True)
    (outputs / "a.bin").write_bytes(b"\xff\0")
    import_sessions(store, claude_file())
    (outside := tmp_path / "outside").mkdir()
    (path := places("claude-code")[1] / link).parent.mkdir(parents=True)
    path.symlink_to(outside / "file" if link.endswith(".jsonl") else outside)

    with pytest.raises(EventSinkError, match="symbolic link"):
        restore_session(store, SESSION)
    assert files_in(outside) == files_in(Path.home()) == {}
    path.unlink()
    assert Path(restore_session(store, SESSION).written[1]).read_bytes() == b"\xff\0"


def test_the_programs_own_folder_may_be_a_link(store, tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    (tmp_path / "config").symlink_to(tmp_path / "disk")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "config"))
    import_sessions(store, claude_file())
    restore_session(store, SESSION)

    assert list(files_in(tmp_path / "disk")) == [f"projects/-srv-shop/{SESSION}.jsonl"]


@pytest.mark.parametrize("name", ["../../../../../a.txt", "a\0b"])
def test_an_outputs_name_cannot_leave_the_folder(store, cli, name):
    import_sessions(store, claude_file())
    store.close()
    note = {"type": "custom", "name": "claude-code.tool-output", "data": {"file": name, "text": "x"}}
    cli("record", SESSION, stdin=json.dumps(note))

    assert "is not a name within" in cli("restore", SESSION, status=1).stderr
    assert files_in(Path.home()) == {}


@pytest.mark.parametrize("session_id", ["../../up", "--help", "a*"])
def test_an_id_that_is_no_file_name_is_refused(store, session_id):
    header = {"type": "session", "id": session_id, "timestamp": "2026-01-01T00:00:00.000Z", "cwd": "/srv"}
    write_lines(
        Path("in/a.jsonl"), header, {"type": "message", "id": "1", "message": {"role": "user", "content": "Hi"}}
    )
    import_sessions(store, "in")

    with pytest.raises(EventSinkError, match="cannot be part of a file's name"):
        restore_session(store, session_id)


@pytest.mark.parametrize("name", ["it's $(touch x); a", "two\nlines\x1b[2J"])
def test_the_printed_command_quotes_the_workspace(store, cli, tmp_path, name):
    (workspace := tmp_path / name).mkdir()
    import_sessions(store, claude_file(cwd=str(workspace)))

    command = cli("restore", "last").stdout

    shown = subprocess.check_output(["bash", "-c", f'claude() {{ echo "$PWD" "$@"; }}; {command}'], text=True)
    assert shown == f"{workspace} --resume {SESSION}\n"
    assert command.strip().isprintable()


@needs_samples
@each_program
@pytest.mark.parametrize("by_older_release", [False, True])
def test_a_session_first_imported_as_usage_doubles_nothing(store, monkeypatch, program, by_older_release):
    sample = places(program)[0]
    import_sessions(store, sample, usage_only=True)
    if by_older_release:  # it added the text, but not the entries of the bill's records
        with monkeypatch.context() as older:
            older.setattr(MissingEntries, "added_to", lambda _, drafts: drafts)
            import_sessions(store, shutil.copytree(sample, "copy"))
    import_sessions(store, sample)
    sessions = [meta.id for meta in store.sessions()]
    before = [store.session(each).meta.cost for each in sessions]
    for each in sessions:
        restore_session(store, each)

    assert import_sessions(store).ok
    assert [store.session(each).meta.cost for each in sessions] == before
    assert files_in(places(program)[1]) == files_in(sample)
