"""This test bounds how often a plain turn waits for PostgreSQL. What background threads do is left out."""

import threading

import pytest
from services import each, turn

from eventsink.postgres.database import Database

pytestmark = pytest.mark.on_postgres

# A turn has one request, and begins with the session closed. The Claude CLI's number of appends varies.
MOST = {
    "claude-agent-sdk": 35,
    "google-adk": 22,
    "langgraph": 22,
    "loop": 14,
    "openai-agents": 17,
    "opentelemetry": 12,
    "pydantic-ai": 16,
    "strands": 26,
}


@each()
def test_a_plain_turn_makes_few_round_trips(store, make, monkeypatch):
    turn(service := make(), "First.")
    store.close()
    trips, use = [], Database.use

    def counted(database, work):
        if not threading.current_thread().name.startswith("eventsink-"):
            trips.append(work)
        return use(database, work)

    monkeypatch.setattr(Database, "use", counted)

    turn(make(), "Second.")

    assert 0 < len(trips) <= MOST[service.PROGRAM]
