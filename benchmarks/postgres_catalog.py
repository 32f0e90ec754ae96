"""This times the catalog's queries in PostgreSQL on few and on many responses. Usage: postgres_catalog.py [FEW [MANY]]

One session of ten responses is written by eventsink. The server copies its rows for all the others, with other ids,
tags and times. Their records are not copied, since these queries read none. The tables are then vacuumed and analysed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from pathlib import Path

from common import heading, race, row

from eventsink import EventStore, Message, SessionPersistenceSink, SessionStarted, Usage

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from postgres_server import PostgresServer

END = datetime(2026, 7, 1, tzinfo=UTC)
MONTH_SECONDS, RESPONSES_PER_SESSION = 30 * 86_400, 10
Query = Callable[[EventStore], object]


def load(server: PostgresServer, responses: int, months: int, tenants: dict[str, int]) -> str:
    """Return the URL of a store whose sessions are spread evenly over `months`, and over so many values of each tag."""
    url, sessions = server.url(), responses // RESPONSES_PER_SESSION
    with EventStore(url) as store, SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("original", SessionStarted(ts=END, tags=dict.fromkeys(tenants, "none")))
        for turn in range(RESPONSES_PER_SESSION):
            ts = END + timedelta(minutes=2 * turn)
            usage = Usage(ts=ts, model=["gpt-4o", "gpt-4o-mini"][turn % 2], input_tokens=1000, output_tokens=40)
            sink.bus.emit("original", Message(ts=ts, role="user", content="Where is my order?"), usage)

    earlier = f"n * {months * MONTH_SECONDS}::bigint / {sessions} / 900 * 900 + 3600"
    name = "'chat-' || n"
    tenant = f"'t' || mod(n, CASE name {' '.join(f'WHEN {tag!r} THEN {size}' for tag, size in tenants.items())} END)"
    changes = {"number": "n", "log": "n", "session": "n", "key": name, "value": tenant, "time": f"time - ({earlier})"}
    changes |= {column: f"{column} - ({earlier}) * 1000000" for column in ("updated", "active", "began")}
    changes |= {"uuid": "md5(uuid || n)", "uuid_hash": "hashtext(uuid || n)"}
    changes["meta"] = f"convert_to(replace(convert_from(meta, 'UTF8'), 'original', {name}), 'UTF8')"
    with server.connect() as connection:
        connection.execute(f"SET search_path = {url.partition('schema=')[2]}; SET session_replication_role = replica")
        for table in ("logs", "snapshots", "sessions", "tags", "default_tags", "past_tags", "responses", "spend"):
            stored = (
                "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 AND attgenerated = ''"
            )
            columns = [column for (column,) in connection.execute(stored, [table])]
            changes["id"] = f"({name})::bytea" if table == "logs" else name
            values = ", ".join(changes.get(column, column) for column in columns)
            copies = f"generate_series(1, {sessions - 1}) n, {table}"
            connection.execute(f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} FROM {copies} ORDER BY n")
            connection.execute(f"VACUUM ANALYZE {table}")
    return url


def tenants_month(tag: str) -> Query:
    return lambda store: store.costs("day", since="2026-06-01", until="2026-06-30", tags={tag: "t1"}).total.requests


def compare(work: str, query: Query, urls: list[str], sizes: tuple[int, int]) -> None:
    """Time an open store, and then one with new objects and a new connection, as a process that has just started."""
    stores, replicas = [EventStore(url) for url in urls], count()

    def cold(url: str) -> None:
        query(EventStore(f"{url}&application_name=cold{id(query)}-{next(replicas)}"))

    found = " and ".join(f"{query(store):,}" for store in stores)
    for note, works, rounds in (
        ("", [partial(query, store) for store in stores], 31),
        (", cold", [partial(cold, url) for url in urls], 7),
    ):
        many, few = race(*works, rounds=rounds)
        row(f"{work} ({found} found){note}, {sizes[0]:,} responses", many, f"the same, {sizes[1]:,}", few, 3)


def main(few: int = 10_000, many: int = 1_000_000) -> None:
    sizes = many, few
    with closing(PostgresServer(max_wal_size="4GB").start()) as server:
        heading()
        year = [load(server, size, 12, {"small": size // 1000, "hundredth": 100}) for size in sizes]
        compare("The newest 20 sessions", lambda store: len(store.sessions(limit=20)), year, sizes)
        compare("A tenant's month, as tenants are added", tenants_month("small"), year, sizes)
        compare("A tenant's month, as each of 100 tenants grows", tenants_month("hundredth"), year, sizes)
        history = [load(server, size, size // few, {"tenth": 10}) for size in sizes]
        compare("A tenant's month, as months are added", tenants_month("tenth"), history, sizes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
