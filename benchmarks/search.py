"""Search, beside ripgrep. Usage: search.py [RECORDS [RECORDS_PER_SESSION]], or search.py deletion [SESSIONS]

`search.py postgres URL [RECORDS]` fills the empty store at the URL, and searches it beside a folder.
"""

from __future__ import annotations

import multiprocessing
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from common import heading, make_messages, race, row, scratch, seconds, show_time

from eventsink import EventStore, Message, SessionWriter

BATCH = 500
SMALL_SESSION = 10  # records
NEEDLE = "deadlock"  # the vocabulary has no k
MEMORY_TARGET_MB = 500
COMMON = make_messages(1)[0]["content"].split()[1:4]
QUERIES = {"a rare word": NEEDLE, "a phrase": f'"{" ".join(COMMON)}"', "a common word": COMMON[0]}


def fill(root: Path | str, session_id: str, messages: list[dict[str, str]]) -> None:
    with SessionWriter.create(".", "benchmark", "gpt-4o", "openai", root=root, session_id=session_id) as writer:
        for start in range(0, len(messages), BATCH):
            writer.write(*(Message(**message) for message in messages[start : start + BATCH]))


def build_corpus(root: Path | str, records: int, per_session: int) -> None:
    """Every record has a word of its own, as real ones have ids, and 100 of them hold the needle."""
    pool = make_messages(min(records, 50_000))
    for first in range(0, records, per_session):
        messages = []
        for n in range(first, min(first + per_session, records)):
            message = pool[n % len(pool)]
            extra = f" {NEEDLE}" if n % max(records // 100, 1) == 0 else ""
            messages.append(message | {"content": f"{message['content']} {n * 2654435761:016x}{extra}"})
        fill(root, f"s{first}", messages)


def index(root: Path) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the whole process, mapped index files included."""
    took = seconds(EventStore(root).open_search_index)
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def queries(root: Path) -> None:
    store = EventStore(root)

    def ours(query: str) -> None:
        assert store.search(query)

    def ripgrep(query: str) -> None:
        subprocess.run(["rg", "-il", "-F", query.strip('"'), root / "sessions"], check=True, stdout=subprocess.DEVNULL)

    ours(NEEDLE)
    for name, query in QUERIES.items():
        mine, peer = race(partial(ours, query), partial(ripgrep, query), rounds=11)
        row(f"Search for {name}, 50 hits", mine, "`rg -il` over the logs", peer, 0.1)


def catch_up(root: Path, length: int) -> None:
    store = EventStore(root)
    fill(root, "long", make_messages(length))
    fill(root, "short", make_messages(100))
    store.open_search_index()

    def append_and_search(writer: SessionWriter) -> None:
        message = Message(role="user", content=(word := f"fresh{writer.session_id}{next(numbers)}"))
        writer.append(message)
        assert [hit.uuid for hit in store.search(word)] == [message.uuid]

    numbers = iter(range(10**6))
    with store.resume("long") as long, store.resume("short") as short:
        at_long, at_short = race(partial(append_and_search, long), partial(append_and_search, short), rounds=41)
    row(f"Append and find it, in a session of {length:,}", at_long, "the same, of 100", at_short, 2)


def deletion(sessions: int = 20_000) -> None:
    """Each deletion and each search has a new store object, as each run of the command has."""
    with scratch() as root:
        build_corpus(root, sessions * SMALL_SESSION, SMALL_SESSION)
        ids = [f"s{n * SMALL_SESSION}" for n in range(sessions)]  # oldest first
        rebuild = seconds(EventStore(root).rebuild_search_index)

        def delete_and_search(**chosen: Any) -> None:
            assert EventStore(root).delete(**chosen)
            assert EventStore(root).search(NEEDLE)

        EventStore(root).sessions()  # builds the catalog
        one = median(seconds(partial(delete_and_search, session_id=ids[sessions * n // 6])) for n in range(1, 6))
        row(f"Delete one of {sessions:,} sessions, and search", one, "rebuilding the index", rebuild, 0.1)
        cutoff = EventStore(root).session(ids[sessions // 100]).meta.updated_at
        oldest = seconds(partial(delete_and_search, older_than=datetime.now(UTC) - cutoff))
        row("Delete the oldest 1% of them, and search", oldest, "rebuilding the index", rebuild, 0.1)


def postgres(url: str, records: int = 200_000) -> None:
    if EventStore(url).sessions():
        sys.exit("This benchmark needs an empty store. Add a new ?schema= to the URL.")
    with scratch() as root:
        for each in url, root:
            build_corpus(each, records, 1000)
        stores = EventStore(url), EventStore(root)
        ours, folder = (seconds(store.open_search_index) for store in stores)
        row(f"Index {records:,} records in PostgreSQL", ours, "a folder", folder)
        for name, query in QUERIES.items():
            ours, folder = race(*(partial(store.search, query) for store in stores), rounds=11)
            row(f"Search for {name}, 50 hits", ours, "a folder", folder)


def main(records: int = 1_000_000, per_session: int = 1000) -> None:
    if not shutil.which("rg"):
        sys.exit("This benchmark needs ripgrep (`rg`).")
    # A fresh process for each step, so that the memory measured is the indexing's alone.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with scratch() as root, fresh:
        fresh.submit(build_corpus, root, records, per_session).result()
        took, peak = fresh.submit(index, root).result()
        sizes = f"{megabytes(root / 'sessions'):,.0f} MB of logs, {megabytes(root / 'cache'):,.0f} MB of index"
        heading()
        queries(root)
        catch_up(root, max(records // 10, 100))
    deletion(max(records // 50, 100))
    verdict = f"≤ {MEMORY_TARGET_MB} MB" + ("" if peak <= MEMORY_TARGET_MB else " **missed**")
    print(f"\nIndexing {records:,} records in sessions of {per_session:,} took {show_time(took)}: {sizes}.")
    print(f"Its peak memory was {peak:.0f} MB (target {verdict}).")


if __name__ == "__main__":
    if sys.argv[1:2] == ["deletion"]:
        heading()
        deletion(*map(int, sys.argv[2:]))
    elif sys.argv[1:2] == ["postgres"]:
        heading()
        postgres(sys.argv[2], *map(int, sys.argv[3:]))
    else:
        main(*map(int, sys.argv[1:]))
