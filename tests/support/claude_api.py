"""This module serves a scripted Messages API on loopback, and runs the real Claude Agent SDK against it alone."""

import json
import shlex
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile

import forking

SIGNATURE = "c2lnbmVk+/=="
QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
)
FROM_THE_SDK = ("CLAUDE_CONFIG_DIR", "CLAUDE_CODE_ENTRYPOINT", "CLAUDE_CODE_SDK_READS_SESSION_STATE")
CLI = Path(find_spec("claude_agent_sdk").origin).with_name("_bundled") / "claude"
_IMPORTED = (*forking.LIBRARY, "eventsink.runtimes.claude_agent_sdk", "genai_prices.data")
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": SIGNATURE}


def say(text):
    return {"type": "text", "text": text}


def call(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def isolated(folder, url, **variables):
    """Return the options that give the CLI a temporary home, and an environment that knows only the server at `url`.

    The SDK would pass on all of this process's environment, so the CLI is started through a script that clears it.
    """
    environment = _environment(folder, url) | variables
    own = " ".join(f'{name}="${name}"' for name in (*environment, *FROM_THE_SDK))
    with NamedTemporaryFile("w", dir=folder, suffix=".sh", delete=False) as script:
        script.write(f'#!/bin/sh\nexec env -i {own} {shlex.quote(str(CLI))} "$@"\n')
    Path(script.name).chmod(0o700)
    environment["CLAUDE_CONFIG_DIR"] = str(folder / "home" / ".claude")
    return {"cli_path": script.name, "cwd": folder / "work", "env": environment}


def _environment(folder, url):
    for name in ("home", "tmp", "work"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    return dict.fromkeys(QUIET, "1") | {
        "PATH": "/usr/bin:/bin",
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "tmp"),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
    }


class Api(ThreadingHTTPServer):
    """`script` maps a prompt to the replies that follow it, each a list of blocks. Anything else gets "Done."."""

    pause = 0  # seconds between a response's last block and its final count

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = {prompt: list(replies) for prompt, replies in script.items()}
        self.requests, self.responses, self._numbers = [], [], count(1)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def total(self, name):
        return sum(response["usage"][name] for response in self.responses)

    def answer(self, request):
        number = next(self._numbers)
        said = json.dumps([message for message in request["messages"] if message["role"] == "user"])
        replies = self.script.get(max(self.script, key=said.rfind, default=None))
        blocks = replies.pop(0) if replies and any(prompt in said for prompt in self.script) else [say("Done.")]
        usage = {"input_tokens": 100 + number, "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 30}
        response = {
            "id": f"msg_{self.server_port}_{number}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": blocks,
            "stop_reason": "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn",
            "usage": usage | {"output_tokens": 50 + number},
        }
        self.requests.append(request)
        self.responses.append(response)
        return response

    def start(self, folder, **plan):
        """Run the SDK in a process of its own, which knows no other server, key or home."""
        environment = _environment(folder, f"http://127.0.0.1:{self.server_port}")
        command = [Path(__file__).with_name("claude_agent.py"), json.dumps(plan, default=str)]
        return forking.Forked(
            command,
            _IMPORTED,
            env=environment,
            cwd=folder / "work",
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, folder, **plan):
        with self.start(folder, **plan) as process:
            output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return [json.loads(line) for line in output.splitlines()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.split("?")[0] != "/v1/messages":
            return self.send_error(404)
        response = self.server.answer(request)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("request-id", response["id"].replace("msg", "req"))
        self.end_headers()
        for event in _stream(response):
            time.sleep(self.server.pause * (event["type"] == "message_delta"))
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return None

    def log_message(self, *_):
        pass


def _stream(response):
    usage = response["usage"]
    opening = response | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(response["content"]):
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": response["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}
