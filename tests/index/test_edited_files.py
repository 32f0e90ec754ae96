"""Which sessions edited a file."""

import json

import pytest
from helpers import SAMPLES, assistant, log_path, needs_samples

import eventsink as es
from eventsink.index.path_pattern import PathPattern, edit_facets
from eventsink.projections.file_edits import edited_paths
from eventsink.testing import MemoryFileSystem

PATCH = "*** Begin Patch\n*** Update File: src/a.py\n@@\n-x\n+*** Add File: no.py\n*** End Patch"
MOVES = "*** Begin Patch\r\n*** Add File: n w\r\n+x\n*** Delete File: /d\n*** Update File: o\n*** Move to: ../m\n"
DIFF = "--- a/src/a.py\n+++ b/src/a.py\n@@ -1 +1 @@\n-x\n+y\n--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
A = ["/w/src/a.py"]


@pytest.mark.parametrize(
    ("name", "arguments", "paths"),
    [
        ("Write", {"file_path": "/w/src/a.py", "content": PATCH.replace("a.py", "b.py")}, A),
        ("MultiEdit", {"file_path": "./src/a.py", "edits": []}, A),
        ("NotebookEdit", {"notebook_path": "src/a.py"}, A),
        ("write", {"filePath": "src\\a.py"}, A),
        ("WriteFile", {"path": "C:\\x\\a.py"}, ["C:/x/a.py"]),
        ("mcp__files__edit_file", {"path": "src/a.py"}, A),
        ("mcp__files__edit_file", {"path": "src/a.py", "dryRun": True}, []),
        ("developer__text_editor", {"command": "str_replace", "path": "src/a.py"}, A),
        ("str_replace_editor", {"command": "view", "path": "src/a.py"}, []),
        ("Read", {"file_path": "src/a.py"}, []),
        ("Task", {"prompt": f"apply_patch {PATCH}"}, []),
        ("apply_patch", PATCH, A),
        ("apply_patch", {"patchText": MOVES}, ["/w/n w", "/d", "/w/o", "/m"]),
        ("apply_patch", [{"type": "update_file", "path": "src/a.py", "diff": "@@"}], A),
        ("patch", {"mode": "patch", "patch": "*** Move File: a -> b"}, ["/w/a", "/w/b"]),
        ("shell", {"command": ["apply_patch", PATCH], "workdir": "/v"}, ["/v/src/a.py"]),
        ("exec_command", {"cmd": f"cd 'l b' && apply_patch <<'EOF'\n{PATCH}\nEOF"}, ["/w/l b/src/a.py"]),
        ("shell", {"command": ["bash", "-lc", f"cd /v; apply_patch <<EOF\n{PATCH}\nEOF"]}, ["/v/src/a.py"]),
        ("exec", f"await tools.apply_patch({json.dumps(PATCH)})", A),
        ("Bash", {"command": f"git apply <<EOF\n{DIFF}EOF"}, [*A, "/w/gone"]),
        ("Bash", {"command": f"git apply --check <<EOF\n{DIFF}EOF"}, []),
        ("Bash", {"command": f"cat > notes <<EOF\n{PATCH}\n{DIFF}EOF"}, []),
        ("Bash", {"command": "sed -i s/x/y/ src/a.py"}, []),
        ("edit", {"path": {"odd": 1}, "command": [1], "patch": None}, []),
        ("edit", None, []),
    ],
)
def test_what_a_call_edits(name, arguments, paths):
    assert edited_paths({"name": name, "arguments": arguments}, "/w") == paths


def test_the_ways_to_name_a_file(tmp_path, monkeypatch):
    (here := tmp_path / "[id]").mkdir()
    (tmp_path / "link").symlink_to(here)
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(here))
    path = f"{here}/src/cart.py"
    ways = [path, "cart.py", "src/cart.py", "./src/cart.py", "../link/src/cart.py", "~/src/cart.py", "src/", "."]
    ways += ["*.py", "src/c*", "[id]/src/cart.py", "src/**/cart.py", "/**/*.p?", "src\\cart.py"]
    wrong = ["art.py", "/src/cart.py", "./cart.py", "src", "Cart.py", "*.js", "lib/cart.py", "[id]/*.py"]

    assert [each for each in ways + wrong if path in PathPattern(each)] == ways
    assert [each for each in ways if not PathPattern(each).facets & edit_facets(path)] == []
    with pytest.raises(es.InvalidArgumentError, match="path"):
        PathPattern("")


def call(call_id, path="src/a.py", name="edit", *, status="ok", **fields):
    yield assistant([es.ToolCall(id=call_id, name=name, arguments={"path": path})], **fields)
    if status == "rejected":
        yield es.Approval(tool_call_id=call_id, decision="rejected", **fields)
    if status:
        yield es.ToolResult(tool_call_id=call_id, content="", is_error=status == "error", **fields)


def edits(store, path, **filters):
    found = store.sessions(edited=path, **filters)
    assert [meta.id for meta in found] == list(found.edits)
    return {id_: [edit.tool_call_id for edit in each] for id_, each in found.edits.items()}


@pytest.fixture(params=["index", "scan", "postgres"])
def any_store(request, root, caplog):
    root = request.getfixturevalue("postgres_url") if request.param == "postgres" else root
    with es.EventStore(root, fs=MemoryFileSystem() if request.param == "scan" else None) as store:
        yield store
    assert not caplog.get_records("call"), "the index must answer by itself"


def test_only_a_sessions_own_successful_edits_count(any_store):
    store = any_store
    assert edits(store, "a.py") == {}
    with es.SessionPersistenceSink(store, strict=True) as sink:
        emit = sink.bus.emit
        emit("old", es.SessionStarted(workspace="/w"), *call("1"), *call("2", "b.md"), *call("3", agent_id="sub"))
        emit("new", es.SessionStarted(workspace="/v"), *call("4"))
        emit("none", *call("5", name="read"), *call("6", status="error"), *call("7", status="rejected"))
        emit("none", *call("8", status=None))
        store.fork("old", new_id="fork")

        assert edits(store, "src/a.py") == edits(store, "*.py") == {"new": ["4"], "old": ["1", "3"]}
        assert edits(store, "/w/src/a.py") == edits(store, "a.py", projects="w") == {"old": ["1", "3"]}
        assert edits(store, "a.py", limit=1) == {"new": ["4"]}
        assert edits(store, "/w/") == {"old": ["1", "2", "3"]}
        emit("none", es.ToolResult(tool_call_id="8", content=""))
    store.delete("new")
    assert edits(store, "a.py") == {"none": ["8"], "old": ["1", "3"]}


def test_only_the_logs_that_name_the_file_are_opened(store, sink, emit, monkeypatch):
    emit("edits", *call("1"))
    emit("reads", *call("2", name="read"), *call("3", "b.py"))
    sink.close()  # a snapshot that it wrote later would make the index look at the log again
    store.open_search_index()
    kind, opened = type(store.internals.backend.session("edits")), set()
    read = kind.read
    monkeypatch.setattr(kind, "read", lambda self, *args: opened.add(self.id) or read(self, *args))

    assert (edits(store, "a.py"), opened) == ({"edits": ["1"]}, {"edits"})


def test_ls_lists_the_edits_and_names_a_damaged_session(cli, store, sink, emit):
    emit("s", es.SessionStarted(workspace="/w"), *call("1", "\x1b[2J/a.py", ts="2026-03-02T12:00Z", agent_id="sub"))
    emit("bad", *call("2"))
    sink.close()
    log_path(store, "bad").write_bytes(log_path(store, "bad").read_bytes().replace(b"src/", b"lib/"))

    done = cli("ls", "--edited", "a.py", "--tz", "Asia/Tokyo", status=1)
    assert done.stdout.endswith("\n\ns\n  #2  2026-03-02 21:00:00 JST  edit [sub]  /w/\\x1b[2J/a.py\n")
    assert "bad/events.jsonl" in done.stderr
    (listed,) = json.loads(cli("ls", "--edited", "a.py", "--json", status=1).stdout)
    assert (listed["id"], [(each["seq"], each["tool"]) for each in listed["edits"]]) == ("s", [(2, "edit")])


@needs_samples
def test_each_coding_agents_real_edit_is_found(store):
    homes = sorted(SAMPLES.glob("coding-agents/*/home"))
    for home in homes:
        es.import_sessions(store, home)

    found = store.sessions(edited="/home/dev/shop-api/src/cart.py")
    assert sorted(meta.program for meta in found) == sorted(home.parent.name for home in homes)
