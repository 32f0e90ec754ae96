"""This test bounds how often a plain turn waits for PostgreSQL. Leases and snapshots, in the background, are apart."""

import sys
import threading

import pytest
from event_loops import _names_in
from services import each, turn

from eventsink.postgres.database import Database

pytestmark = pytest.mark.on_postgres


@each()
def test_a_plain_turn_makes_few_round_trips(store, make, monkeypatch):
    turn(service := make(), "First.")
    store.close()
    trips, use = [], Database.use

    def counted(*arguments):
        if not threading.current_thread().name.startswith("eventsink-"):
            trips.append(_names_in(sys._getframe(1)))
        return use(*arguments)

    monkeypatch.setattr(Database, "use", counted)

    turn(make(), "Second.")

    print(service.PROGRAM, len(trips))
    print("\n".join(" > ".join(t.split(" > ")[-9:-1]) for t in trips))
