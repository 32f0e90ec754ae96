"""The real Claude Code resumes a session that was deleted and then restored from a packed archive."""

import json
import shutil
import subprocess
from contextlib import closing

import pytest
from claude_api import Api, call, isolated, say


@pytest.mark.parametrize("workspace", ["it's a shop; $HOME é🛒", "long" * 55], ids=["odd", "long"])
def test_claude_resumes_a_session_that_was_imported_packed_deleted_and_restored(tmp_path, store, cli, workspace):
    script = {
        "Count the stock": [
            [call("toolu_big", "Bash", command="seq 20000")],
            [call("toolu_agent", "Agent", description="Check", prompt="Check the shelves", subagent_type="Explore")],
            [say("There are 20000 parts.")],
        ],
        "Check the shelves": [[say("The shelves are full.")]],
    }
    with closing(Api(script)) as api:
        options = isolated(tmp_path, f"http://127.0.0.1:{api.server_port}")
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "claude").symlink_to(options["cli_path"])
        (tmp_path / workspace).mkdir()
        env = options["env"] | {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}

        def shell(command, cwd):
            command += " --model claude-sonnet-4-5 --allowedTools Bash Agent"
            subprocess.run(["sh", "-c", command], cwd=cwd, env=env, stdin=subprocess.DEVNULL, timeout=120, check=True)

        def files():
            return {path: path.read_bytes() for path in projects.rglob("*") if path.is_file()}

        shell("claude -p 'Count the stock'", tmp_path / workspace)
        projects = tmp_path / "home" / ".claude" / "projects"
        originals = files()
        assert {"subagents", "tool-results"} <= {path.parent.name for path in originals}
        (session_id,) = json.loads(cli("import", "--pack", "--json").stdout)["packed"]
        shutil.rmtree(projects)

        command = cli("restore", session_id[:8]).stdout.strip()

        assert files() == originals
        assert json.loads(cli("import", "--json").stdout)["events"] == 0
        shell(f"{command} -p 'And now?'", tmp_path)
        sent = json.dumps(api.requests[-1]["messages"])
        said = ["Count the stock", "seq 20000", "The shelves are full.", "There are 20000 parts.", "And now?"]
        assert [text for text in said if text not in sent] == []
        (output,) = (path for path in originals if path.parent.name == "tool-results")
        assert json.dumps(str(output))[1:-1] in sent
        cli("import")
        cost = store.session(session_id).meta.cost
        assert (cost.requests, cost.output_tokens) == (len(api.responses), api.total("output_tokens"))
