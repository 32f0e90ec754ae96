"""This module lets a deferred tool call run only once, however many processes resume its session."""

from __future__ import annotations

from contextlib import suppress
from weakref import finalize

from eventsink.errors import StorageError
from eventsink.events import ToolCall
from eventsink.events.values import Json
from eventsink.formats.claude_code.translator import clearing_uuid
from eventsink.lru import BoundedDict
from eventsink.recording.step import Step
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.transcripts import EXIT

_MAX_LOST = 10_000


class CallClaims:
    """These are the deferred calls that one run has claimed. Each has a mark that shows that its claimant is alive."""

    def __init__(self, repeat: bool) -> None:
        self._repeat = repeat
        self._marks: dict[str, finalize[[], CallClaims]] = {}

    def claim(self, step: Step, session: SessionMirror, call: ToolCall, lane: str | None) -> bool:
        """Claim a deferred call. Return False if it must not run because a claimant died while running it.

        Raises:
            AlreadyResumedError: Another run is running the call, or has finished it.
            MaskedArgumentsError: Redaction has changed the call's arguments.
        """
        run, uuid = step.internals.run, clearing_uuid(session.deferred[call.id])
        backend, is_open = run.channel.stored.backend, call.id in session.state.open_calls.by_id
        is_claimed = uuid in session.uuids or not is_open
        is_orphan = is_claimed and is_open and not backend.is_request_running(uuid)
        if is_orphan and not self._repeat and run.side_effects.get(call.name) != "read_only":
            return False
        run.claimed.discard(call.id)  # the CLI asks once for each time that it would run the tool
        step.resume([call.id], repeat=self._repeat or is_orphan or not is_claimed, agent_id=lane)
        step.start_tool(call, agent_id=lane)
        with suppress(StorageError):  # a rival then takes the call for an orphan, and does not run it either
            if not backend.is_request_running(uuid):
                self._marks[call.id] = finalize(self, backend.mark_request_running(uuid).close)
        return True

    def release(self, *call_ids: str) -> None:
        for call_id in call_ids:
            if close := self._marks.pop(call_id, None):
                close()

    def release_all(self) -> None:
        self.release(*self._marks)


class LostClaims:
    """This class keeps a process that has lost a claim from changing the transcript.

    Such a process is told to defer the call again, since that sends no request. If its entries were stored, they would
    reopen the pause, branch the conversation, and make it seem that the winner had exited.
    """

    def __init__(self) -> None:
        self._expected: BoundedDict[str, list[str]] = BoundedDict(_MAX_LOST)  # by session, call ids and `EXIT`s
        self._dropped: BoundedDict[str, None] = BoundedDict(_MAX_LOST)

    def add(self, session_id: str, call_id: str) -> None:
        self._expected[session_id] = [*self._expected.get(session_id, ()), call_id, EXIT]

    def without_their_entries(self, session_id: str, entries: list[Json]) -> list[Json]:
        """Return the entries, less the losers' deferrals and exits, and whatever descends from those."""
        expected = self._expected.get(session_id)
        return entries if expected is None else [entry for entry in entries if not self._drops(entry, expected)]

    def _drops(self, entry: Json, expected: list[str]) -> bool:
        is_dropped = any(str(entry.get(name)) in self._dropped for name in ("uuid", "parentUuid", "leafUuid"))
        match entry:
            case {"attachment": {"type": "hook_deferred_tool", "toolUseID": sign}} | {"type": sign} if sign in expected:
                expected.remove(sign)
                is_dropped = True
        if is_dropped and isinstance(uuid := entry.get("uuid"), str):
            self._dropped[uuid] = None
        return is_dropped
