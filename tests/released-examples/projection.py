"""A projection of your own: failed tool calls by tool, in SQLite, carried on from where it stopped."""

import sqlite3
import tempfile
from pathlib import Path

from eventsink import EventStore, SessionPersistenceSink, ToolResult


def catch_up(store: EventStore, db: sqlite3.Connection) -> int:
    """Returns how many events it read. Without `timeout`, it would go on following."""
    db.executescript("""
        CREATE TABLE IF NOT EXISTS cursors (session TEXT PRIMARY KEY, cursor TEXT);
        CREATE TABLE IF NOT EXISTS failures (session TEXT, tool TEXT);
    """)
    read = 0
    for update in store.follow(cursors=dict(db.execute("SELECT * FROM cursors")), timeout=0):
        session = update.session_id
        results = [event for event in update.events if isinstance(event, ToolResult) and not event.inherited]
        failed = [(session, result.tool_name) for result in results if result.is_error]
        with db:  # the rows and the cursor are saved together, or not at all
            if update.restarted:
                db.execute("DELETE FROM failures WHERE session = ?", [session])
            db.executemany("INSERT INTO failures VALUES (?, ?)", failed)
            db.execute("REPLACE INTO cursors VALUES (?, ?)", [session, update.cursor])
        read += len(update.events)
    return read


with tempfile.TemporaryDirectory() as folder:
    store, db = EventStore(Path(folder) / "runs"), sqlite3.connect(Path(folder) / "failures.db")
    with SessionPersistenceSink(store) as sink:
        for call_id in "ab":
            sink.bus.emit("deploy", ToolResult(tool_call_id=call_id, tool_name="ssh", is_error=True))
            print(f"Read {catch_up(store, db)}:", db.execute("SELECT tool, count(*) FROM failures").fetchall())
    db.close()

# Prints:
# Read 2: [('ssh', 1)]
# Read 1: [('ssh', 2)]
