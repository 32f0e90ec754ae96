"""Spans a second through `serve --otlp`, beside Phoenix, whose command must be on the PATH.

Each server has one core, and is timed from the first request until its store has every span.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from common import heading, make_messages, row, scratch
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from eventsink import EventStore

BATCH, SPAN_BYTES, TOKEN = 512, 2000, "benchmark"
SPANS_IN_A_TURN, TURNS = 4, 5
CHAT = {"request.model": "gpt-4o", "provider.name": "openai", "usage.input_tokens": 1000, "usage.output_tokens": 50}


def requests(count: int) -> list[bytes]:
    """Conversations of five turns. A turn is a trace: an agent, two requests and a tool, with 2 KB to a span."""
    rng, texts = random.Random(1), [message["content"] * 3 for message in make_messages(997)]
    bodies, began = [], time.time_ns()
    for first in range(0, count, BATCH):
        request = ExportTraceServiceRequest()
        spans = request.resource_spans.add().scope_spans.add().spans
        for turn in range(first // SPANS_IN_A_TURN, (first + BATCH) // SPANS_IN_A_TURN):
            trace_id, root_id, start = rng.randbytes(16), rng.randbytes(8), began + turn * 1_000_000
            for at, attributes in enumerate(turn_of(turn, [rng.choice(texts)[:1750] for _ in range(3)])):
                span = spans.add(
                    trace_id=trace_id, name=attributes["operation.name"], end_time_unix_nano=start + at + 1
                )
                is_root = at == SPANS_IN_A_TURN - 1
                span.span_id, span.parent_span_id = (root_id, b"") if is_root else (rng.randbytes(8), root_id)
                span.start_time_unix_nano = start + (0 if is_root else at)
                for key, value in attributes.items():
                    kind = "int_value" if isinstance(value, int) else "string_value"
                    span.attributes.add(key=f"gen_ai.{key}", value={kind: value})
        bodies.append(request.SerializeToString())
    assert len(bodies[0]) >= BATCH * SPAN_BYTES, len(bodies[0]) / BATCH
    return bodies


def turn_of(turn: int, texts: list[str]) -> list[dict]:
    def chat(said: dict, replied: dict) -> dict:
        sent, reply = [{"role": "user", "parts": [said]}], [{"role": "assistant", "parts": [replied]}]
        messages = {"input.messages": json.dumps(sent), "output.messages": json.dumps(reply)}
        return {"operation.name": "chat", "response.finish_reasons": "stop", **CHAT, **messages}

    call, (prompt, result, answer) = f"call_{turn}", texts
    return [
        chat({"type": "text", "content": prompt}, {"type": "tool_call", "id": call, "name": "search"}),
        {"operation.name": "execute_tool", "tool.name": "search", "tool.call.id": call, "tool.call.result": result},
        chat({"type": "tool_call_response", "id": call, "result": result}, {"type": "text", "content": answer}),
        {"operation.name": "invoke_agent", "conversation.id": f"chat-{turn // TURNS}"},
    ]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(is_done: Callable[[], object], server: subprocess.Popen) -> None:
    while not is_done():
        assert server.poll() is None, "The server has ended."
        time.sleep(0.1)


@contextmanager
def serving(command: list[str], port: int, home: Path, settings: dict[str, str]) -> Iterator[subprocess.Popen]:
    def is_listening() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    pinned = ["taskset", "-c", str(max(os.sched_getaffinity(0))), *command]
    env = {"HOME": str(home), "PATH": os.environ["PATH"], **settings}
    with (home / "log").open("w") as log, subprocess.Popen(pinned, env=env, stdout=log, stderr=log) as server:
        try:
            wait_until(is_listening, server)
            yield server
        finally:
            if server.poll() is not None:
                print((home / "log").read_text()[-2000:], file=sys.stderr)
            server.kill()


def usage(server: subprocess.Popen) -> tuple[float, int]:
    """A process's CPU seconds so far, and its peak memory in MB."""
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    peak = Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(peak) // 1024


def measure(name: str, server: subprocess.Popen, port: int, bodies: list[bytes], is_done: Callable[[], bool]) -> float:
    """Send the bodies and wait until they are stored. Print the figures, and return the seconds for 1,000 spans."""
    headers = {"content-type": "application/x-protobuf", "authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60) as client:
        began, (cpu_before, _) = time.perf_counter(), usage(server)
        for body in bodies:
            while (answer := client.post("/v1/traces", content=body)).status_code in (429, 503):
                time.sleep(0.5)
            answer.raise_for_status()
    wait_until(is_done, server)
    seconds, (cpu, peak), count = time.perf_counter() - began, usage(server), len(bodies) * BATCH
    rates = f"{count / seconds:,.0f} a second, {count / (cpu - cpu_before):,.0f} a CPU second"
    print(f"{name}: {count:,} spans, {rates}, peak {peak} MB", flush=True)
    return seconds / count * 1000


def ours(count: int) -> float:
    with scratch() as home:
        port, root = free_port(), home / "root"
        command = [
            sys.executable,
            "-m",
            "eventsink",
            f"--root={root}",
            "serve",
            "--otlp",
            "--no-open",
            f"--port={port}",
        ]
        with serving(command, port, home, {"EVENTSINK_OTLP_TOKEN": TOKEN}) as server:
            seconds = measure("eventsink", server, port, requests(count), lambda: not (root / "otlp/waiting").exists())
        billed = sum(meta.event_counts.get("usage", 0) for meta in EventStore(root).sessions())
        assert billed == count // 2, f"{billed} responses are stored, of {count // 2}"
    return seconds


def phoenix(command: str, count: int) -> float:
    with scratch() as home:
        port = free_port()
        settings = {"HOST": "127.0.0.1", "PORT": port, "GRPC_PORT": free_port(), "WORKING_DIR": home}
        settings |= {"TELEMETRY_ENABLED": "false", "ALLOW_EXTERNAL_RESOURCES": "false"}

        def has_all() -> bool:
            with closing(sqlite3.connect(home / "phoenix.db")) as database:
                return database.execute("SELECT max(id) FROM spans").fetchone() == (count,)

        with serving([command, "serve"], port, home, {f"PHOENIX_{k}": str(v) for k, v in settings.items()}) as server:
            return measure("Phoenix", server, port, requests(count), has_all)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=120, help="of 512 spans. Phoenix gets a thirtieth as many.")
    count = parser.parse_args().batches * BATCH
    ours(max(count // 6 // BATCH, 1) * BATCH)  # its peak shows whether memory grows with the work
    seconds = ours(count)
    theirs = phoenix(command, max(count // 30 // BATCH, 1) * BATCH) if (command := shutil.which("phoenix")) else None
    print()
    heading()
    row("Store 1,000 spans of 2 KB", seconds, "One second", 1.0, 1)
    if theirs:
        row("Store 1,000 spans of 2 KB", seconds, "Phoenix", theirs, 0.333)
    else:
        print("\nPhoenix is not on the PATH, so it was not measured.")


if __name__ == "__main__":
    main()
