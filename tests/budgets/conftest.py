from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from spending import Alerts

from eventsink.budgets import watches


@pytest.fixture
def alerts():
    return Alerts()


@pytest.fixture
def clock(monkeypatch):
    """Set `now` to move the time that budgets go by."""
    clock = SimpleNamespace(now=datetime(2026, 3, 15, 12, tzinfo=UTC))
    monkeypatch.setattr(watches, "now", lambda: clock.now)
    return clock
