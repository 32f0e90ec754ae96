from pathlib import Path

import pytest
from claude_code_files import SESSION, Transcript, call, chat
from helpers import files_of

from eventsink import Custom, import_sessions, redact_secrets

OUTPUT = "line\r\n" * 500 + "the zebrafish failed\n"


def overflowing(path="/gone/tool-results/b1.txt"):
    t = Transcript()
    t.user("run it")
    t.reply("m1", call("c1"), stop="tool_use")
    notice = f"<persisted-output>\nOutput too large. Full output saved to: {path}\n\nPreview:\nline</persisted-output>"
    t.result("c1", notice, toolUseResult={"persistedOutputPath": str(path)})
    t.reply("m2", "done")
    return t


def save(t, name="b1.txt", content=OUTPUT):
    return t.write(f"{SESSION}/tool-results/{name}", content.encode() if isinstance(content, str) else content)


def outputs(store):
    return [each for each in store.session(SESSION).events(types=Custom) if each.name == "claude-code.tool-output"]


@pytest.mark.parametrize("comes_late", [False, True])
def test_overflowed_output_is_kept_once_searched_and_shown(store, cli, comes_late):
    t = overflowing()
    t.write()
    if comes_late:
        import_sessions(store, "claude")
    save(t)
    assert import_sessions(store, "claude").ok
    t.user("more")
    assert import_sessions(store, t.write()).ok

    assert [each.data for each in outputs(store)] == [{"file": "b1.txt", "tool_call_id": "c1", "text": OUTPUT}]
    assert len(store.search("zebrafish")) == 1
    assert "the zebrafish failed" in cli("show", SESSION).stdout
    for format in ("markdown", "html"):
        cli("export", SESSION, "--format", format, "-o", f"out.{format}")
        assert "the zebrafish failed" in Path(f"out.{format}").read_text()


def test_files_that_no_result_names_and_bytes_that_are_not_text_are_kept_exactly(store):
    t = chat()
    t.write()
    save(t, "pdf/page-1.jpg", b"\xff\xd8 caf\xe9")
    save(t, "other.jsonl", chat("elsewhere").data)

    assert import_sessions(store, "claude").imported == [SESSION]

    assert [(each.data["file"], each.native) for each in outputs(store)] == [
        ("other.jsonl", None),
        ("pdf/page-1.jpg", b"\xff\xd8 caf\xe9"),
    ]


@pytest.mark.parametrize("link", [None, "tool-results/b1.txt", "tool-results", "."])
def test_nothing_outside_the_sessions_folder_is_read(store, link):
    outside = Path("outside/tool-results/b1.txt").resolve()
    outside.parent.mkdir(parents=True)
    outside.write_text(OUTPUT)
    folder = overflowing(outside).write().with_suffix("")
    if link:
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        (folder / link).symlink_to(outside.parents[1] / link)

    assert import_sessions(store, "claude").ok

    assert outputs(store) == []


def test_a_file_past_the_limit_is_reported_and_costs_nothing_else(store):
    t = overflowing()
    t.write()
    with save(t).open("ab") as file:
        file.truncate(32 * 1024 * 1024 + 1)

    (bad,) = import_sessions(store, "claude").bad_lines

    assert (Path(bad.file).name, "32 MiB" in bad.reason) == ("b1.txt", True)
    assert store.session(SESSION).meta.message_count == 4


def test_output_is_redacted_and_stays_erased(store, cli):
    t, secret = overflowing(), "ghp_" + "a1" * 20
    t.write()
    save(t, content=f"zebrafish {secret}")
    save(t, "unnamed.bin", b"\xff zebrafish " + secret.encode())
    import_sessions(store, "claude", redact=redact_secrets)
    assert [(each.data["text"][-10:], each.native) for each in outputs(store)] == [
        ("[REDACTED]", None),
        ("[REDACTED]", b"\xff zebrafish [REDACTED]"),
    ]

    cli("rm", SESSION, "--keep-usage", "--yes")
    t.user("later", timestamp="2999-01-01T00:00:00.000Z")
    import_sessions(store, t.write())

    log = files_of(store, SESSION).log.read_bytes()
    assert (b"later" in log, b"zebrafish" in log) == (True, False)
