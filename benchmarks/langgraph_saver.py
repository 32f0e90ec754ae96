"""`EventSinkSaver` beside LangGraph's `SqliteSaver`: `python benchmarks/langgraph_saver.py [TURNS]`.

Each pair is equally durable: SQLite's write-ahead log survives a kill at NORMAL, and a power cut at FULL.
"""

from __future__ import annotations

import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from common import heading, make_messages, row, scratch, seconds
from langchain_core.messages import AIMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

from eventsink import EventStore, SessionPersistenceSink
from eventsink.runtimes.langgraph import EventSinkSaver

TURNS = int(sys.argv[1]) if len(sys.argv) > 1 else 500
MOST_BYTES_A_TURN = 10_000
TEXTS = [message["content"] for message in make_messages(2 * TURNS)]
CONFIG = {"configurable": {"thread_id": "chat"}, "recursion_limit": TURNS + 10}


def answering() -> StateGraph:
    def answer(state: MessagesState) -> dict[str, Any]:
        return {"messages": [AIMessage(TEXTS[len(state["messages"])])]}

    return StateGraph(MessagesState).add_node("answer", answer).add_edge(START, "answer")


def one_run(saver: Any) -> None:
    looping = answering().add_conditional_edges("answer", lambda s: "answer" if len(s["messages"]) < TURNS else END)
    assert len(looping.compile(saver).invoke({"messages": []}, CONFIG, durability="sync")["messages"]) == TURNS


def a_run_each(saver: Any) -> None:
    graph = answering().compile(saver)
    for question in TEXTS[::2]:
        state = graph.invoke({"messages": [("user", question)]}, CONFIG, durability="sync")
    assert [message.content for message in state["messages"]] == TEXTS


def ours(work: Callable[[Any], None], folder: Path, durability: Any) -> None:
    with SessionPersistenceSink(EventStore(folder), durability=durability, strict=True) as sink:
        work(EventSinkSaver(sink))


def theirs(work: Callable[[Any], None], folder: Path, synchronous: str) -> None:
    with closing(sqlite3.connect(folder / "checkpoints.db", check_same_thread=False)) as connection:
        connection.execute(f"PRAGMA synchronous={synchronous}")
        work(SqliteSaver(connection))


def measure(side: Callable[..., None], work: Callable[[Any], None], durability: str) -> tuple[float, int]:
    with scratch() as folder:
        time = seconds(lambda: side(work, folder, durability))
        return time, sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    sizes = []
    heading()
    for name, work, durability, synchronous in (
        (f"{TURNS} LangGraph steps of 1 KB", one_run, "written", "NORMAL"),
        (f"{TURNS} LangGraph steps of 1 KB", one_run, "synced", "FULL"),
        (f"{TURNS} LangGraph runs, 1 KB each way", a_run_each, "written", "NORMAL"),
    ):
        (time, size), (peer_time, peer_size) = measure(ours, work, durability), measure(theirs, work, synchronous)
        row(f"{name}, {durability}", time, f"`SqliteSaver`, {synchronous}", peer_time, 1)
        limit = TURNS * MOST_BYTES_A_TURN
        verdict = f"≤ {limit / 1e6:g} MB" + ("" if size <= limit else " **missed**")
        sizes.append(f"| {name}, {durability} | {size / 1e6:.2f} MB | {peer_size / 1e6:.0f} MB | {verdict} |")
    print("\n| On disk | eventsink | `SqliteSaver` | Target |\n|---|---|---|---|", *sizes, sep="\n")


if __name__ == "__main__":
    main()
