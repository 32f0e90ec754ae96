import json
import os
import pty
import subprocess
import sys

from helpers import calling, log_path, user

import eventsink as es


def test_search_prints_plain_text_or_json_and_takes_dashes(cli, emit):
    emit("chat-1", user("git push --force\nthen rm -rf /tmp/x", ts="2026-03-02T12:00:00Z"))
    emit("other", es.SessionUpdated(tags={"k": "v"}, workspace="/w"), calling("force", name="bash"))

    assert cli("search", "--", "rm", "-rf", "--force").stdout == (
        "chat-1  #2  2026-03-02 12:00 UTC  user  git push --force\\nthen rm -rf /tmp/x\n"
        "  git push --force then rm -rf /tmp/x\n"
    )
    (hit,) = json.loads(cli("search", "rm -rf", "--json", "--session", "ch", "--until", "2026-03-02").stdout)
    assert (hit["session_id"], hit["seq"]) == ("chat-1", 2)
    filters = "--type message --role assistant --tool bash --tool ls --workspace /w --tag k=v --since 2026-03-03"
    done = cli("search", "force", "--limit", 1, *filters.split())
    assert done.stdout.endswith("assistant  bash  w\n  bash q: force\n")
    assert "--limit" in done.stderr
    assert cli("search", "absent").stdout == ""
    assert "not a date" in cli("search", "x", "--since", "soon", status=2).stderr


def test_part_of_a_programs_or_a_projects_name_gets_a_suggestion(cli, emit):
    emit("s", es.SessionStarted(program="claude-code", workspace="/src/my shop"), user("needle"))

    for command in (["ls"], ["cost"], ["search", "needle"]):
        assert "Did you mean --program claude-code?" in cli(*command, "--program", "Claude").stderr
        assert "Did you mean --project 'my shop'?" in cli(*command, "--project", "shop").stderr
    assert "Did you mean" not in cli("search", "absent", "--program", "claude-code").stderr


def test_a_terminal_gets_highlights_and_none_of_the_texts_own_codes(root, emit):
    emit("s\x1b[2J", es.Message(role="\x1b]0;x\x07", content="needle \x1b[2J \x9b [/bad] list[int] :smile: \u202e"))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "eventsink", "--root", root, "search", "needle"]
    subprocess.run(command, stdout=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 10_000).decode()
    os.close(ours)
    os.close(theirs)

    assert "\x1b[1;33mneedle\x1b[0m \\x1b[2J \\x9b [/bad] list[int] :smile: \\u202e" in shown
    assert "\x1b[2J" not in shown
    assert "\x07" not in shown


def test_a_damaged_session_is_named_and_the_rest_are_searched(cli, store, sink, emit):
    emit("bad", user("needle"))
    emit("good", user("needle"))
    sink.close()
    log_path(store, "bad").write_bytes(log_path(store, "bad").read_bytes().replace(b"needle", b"noodle"))

    done = cli("search", "needle", "--json", status=1)
    assert [hit["session_id"] for hit in json.loads(done.stdout)] == ["good"]
    assert "bad/events.jsonl, line 2" in done.stderr


def test_rebuild_remakes_the_index_and_rm_removes_it(cli, store, root, sink, emit):
    emit("a", user("needle"))
    emit("b", user("needle"))
    sink.close()
    store.open_search_index()
    (old,) = root.glob("cache/search/*.term")

    cli("rebuild")
    (new,) = root.glob("cache/search/*.term")
    assert new != old
    cli("rm", "a", "b", "--keep-usage", "--yes")
    assert list(root.glob("cache/search/*")) == []
    assert store.search("needle") == []


def test_a_hit_says_which_session_it_is_from_and_names_its_zone(cli, emit):
    emit("s", es.SessionStarted(workspace="/w/shop", program="codex"), user("Migrate it", ts="2026-02-28T23:30:00Z"))
    asked = "search", "migr", "--prefix", "--since", "2026-03", "--program", "CODEX", "--project", "shop"

    shown = cli(*asked, env={"EVENTSINK_TZ": "Europe/Paris"}).stdout
    assert shown == "s  #2  2026-03-01 00:30 CET  user  Migrate it · shop · codex\n  Migrate it\n"
    (hit,) = json.loads(cli(*asked, "--tz", "Europe/Paris", "--json").stdout)
    assert (hit["name"], hit["project"], hit["program"]) == ("Migrate it", "shop", "codex")
