"""This module stores a run that waits for approvals or external tools in an `Interrupt`, and reads it back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests

from eventsink.events import Event, Interrupt, InterruptCleared, SideEffect
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME
from eventsink.runtimes.pydantic_ai.translation import tool_call
from eventsink.runtimes.pydantic_ai.view import ConversationView

_REQUESTS = TypeAdapter(DeferredToolRequests)


def pending_requests(view: ConversationView, lane: str | None) -> DeferredToolRequests | None:
    interrupt = view.pending_interrupt(lane)
    return _REQUESTS.validate_python(interrupt.native) if interrupt and interrupt.native_format == RUNTIME else None


def pause_events(
    requests: DeferredToolRequests | None,
    pending: Interrupt | None,
    side_effects: Mapping[str, SideEffect],
    **lane_fields: Any,
) -> list[Event]:
    """Return the events that replace the `pending` interrupt with one for `requests`, or clear it if that is None."""
    cleared: list[Event] = [InterruptCleared(**lane_fields)] if pending else []
    if requests is None:
        return cleared
    native = _REQUESTS.dump_python(requests, mode="json", fallback=repr)
    calls = [tool_call(part, side_effects) for part in (*native["approvals"], *native["calls"])]
    if pending and [call.id for call in pending.pending_tool_calls] == [call.id for call in calls]:
        return []
    reason = "approval" if requests.approvals else "external tool call"
    interrupt = Interrupt(reason=reason, pending_tool_calls=calls, native=native, native_format=RUNTIME, **lane_fields)
    return [*cleared, interrupt]
