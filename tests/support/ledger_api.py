"""This module serves four providers' APIs on loopback, and keeps a ledger of what each request would be billed.

Like the real ones, it refuses a history that has a call without a result or a result without a call.
"""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from ledger_formats import FORMATS, Answer

MODELS = {
    "openai": "gpt-4o",
    "openai-responses": "gpt-4o",
    "anthropic": "claude-sonnet-4-5",
    "gemini": "gemini-2.5-flash",
}
TEXT = ["The parcel ", "left the ", "warehouse."]


@dataclass
class Reply:
    """A reply says what the API does with one request. By default it answers with `TEXT`.

    Attributes:
        opening: Pieces of text that come before `TEXT`.
        calls: The arguments of each call of the tool `tool` that the model makes in place of that text.
        status: An HTTP error to refuse the request with, at no cost.
        breaks: `drop` closes the connection after the first piece of text, and `hang` stalls there until `release`.
            `pause` stalls likewise, and then sends the rest.
        break_at: A part of the piece of a stream after which it breaks.
        has_usage: Whether the response says what it used.
    """

    calls: tuple = ()
    tool: str = "refund"
    status: int = 200
    breaks: str | None = None
    break_at: str = TEXT[0]
    has_usage: bool = True
    opening: tuple = ()


class LedgerApi(ThreadingHTTPServer):
    """`script` holds the next replies. `requests` has every body, and `ledger` has each billed `Answer`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.ledger, self.invalid_histories = [], [], [], []
        self.is_hanging, self.release, self.mutex = threading.Event(), threading.Event(), threading.Lock()
        self.on_request = lambda: None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has gone is no error here."""

    def totals(self):
        """The ledger's sums, under the names that `CostTotals` has."""
        sums = {"input_tokens": "uncached", "cache_read_tokens": "cached", "output_tokens": "output"}
        return {"requests": len(self.ledger)} | {
            name: sum(getattr(answer, field) for answer in self.ledger) for name, field in sums.items()
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # chunked bodies let a client tell a dropped stream from a finished one
    disable_nagle_algorithm = True

    def do_POST(self):
        api, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        wire = next((each for each in FORMATS if each.serves(self.path.split("?")[0])), None)
        if wire is None:
            return self._refuse(404, "no such route")
        api.on_request()
        with api.mutex:
            api.requests.append(body)
            if unpaired := _unpaired(wire.calls_and_results(body)):
                api.invalid_histories.append(body)
                return self._refuse(400, f"a call or a result stands alone: {unpaired}")
            reply = api.script.pop(0) if api.script else Reply()
            if reply.status != 200:
                return self._refuse(reply.status, "the mock refuses this request")
            number = len(api.ledger) + 1
            model = body.get("model") or self.path.rpartition("/")[2].partition(":")[0]
            offered = (each.get("name", "") for each in body.get("tools") or ())
            tool = next((name for name in offered if name.endswith(f"__{reply.tool}")), reply.tool)  # MCP adds a prefix
            calls = [(f"call_{api.server_port}_{number}_{n}", tool, each) for n, each in enumerate(reply.calls)]
            text = [] if calls else [*reply.opening, *TEXT]
            answer = Answer(f"{api.server_port}_{number}", model, text, calls, 100 + number, 1024, 50 + number)
            api.ledger.append(answer)
        if body.get("stream") or "streamGenerateContent" in self.path:
            return self._send(
                "text/event-stream", wire.stream(answer, body, reply.has_usage), reply.breaks, reply.break_at
            )
        whole = json.dumps(wire.whole(answer, reply.has_usage))
        return self._send("application/json", [whole[:10], whole[10:]], reply.breaks, break_at="{")

    def _send(self, content_type, pieces, breaks, break_at):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("request-id", f"req_{uuid4().hex}")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data := piece.encode()), data))
            if breaks and break_at in piece:
                if breaks in ("hang", "pause"):
                    self.server.is_hanging.set()
                    self.server.release.wait(60)
                if breaks != "pause":
                    self.close_connection = True
                    return
        self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, status, message):
        data = json.dumps(
            {"type": "error", "error": {"type": "api_error", "code": status, "message": message}}
        ).encode()
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(data),
            "retry-after-ms": 1,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _unpaired(steps):
    """Return the ids that have no partner, given `("call", id)`, `("result", id)` and `("prompt", None)` in order."""
    waiting, alone = [], []
    for kind, call_id in steps:
        if kind == "call":
            waiting.append(call_id)
        elif kind == "prompt":
            alone, waiting = alone + waiting, []
        else:
            (waiting.remove if call_id in waiting else alone.append)(call_id)
    return alone + waiting
