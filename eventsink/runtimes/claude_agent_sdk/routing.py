"""This module gives each batch of entries to the run that it belongs to."""

from __future__ import annotations

from weakref import WeakValueDictionary

from claude_agent_sdk import SessionListSubkeysKey

from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.runtimes.claude_agent_sdk.claims import LostClaims
from eventsink.runtimes.claude_agent_sdk.runs import CliRun, TranscriptRun
from eventsink.runtimes.claude_agent_sdk.sessions import SdkSessions

MAX_RUNS = 10_000


class SessionRuns:
    """This class knows which run each session's entries belong to, since the SDK does not say.

    Attributes:
        hooked: The latest run with hooks, by session id. Its options hold it, so a request that is still open when they
            are dropped counts as lost.
        loaded: The id of the log that each session was last loaded from.
    """

    def __init__(self, sessions: SdkSessions) -> None:
        self.sessions, self.lost_claims = sessions, LostClaims()
        self.hooked: WeakValueDictionary[str, CliRun] = WeakValueDictionary()
        self.loaded: BoundedDict[str, str] = BoundedDict(MAX_RUNS)
        self._plain: BoundedDict[tuple[str, str], TranscriptRun] = BoundedDict(MAX_RUNS)

    async def append(self, key: SessionListSubkeysKey, subpath: str | None, entries: list[Json]) -> None:
        if subpath is None and any(entry.get("type") == "user" and not entry.get("parentUuid") for entry in entries):
            self.note_loaded(key, "")  # a transcript begins
        await self.of(key).append(subpath, self.lost_claims.without_their_entries(key["session_id"], entries))

    def of(self, key: SessionListSubkeysKey) -> TranscriptRun:
        if (run := self.hooked.get(key["session_id"])) and run.key["project_key"] == key["project_key"]:
            return run
        name, log_id = (key["project_key"], key["session_id"]), self.loaded.get(key["session_id"], "")
        plain = self._plain[name] = self._plain.get(name) or TranscriptRun(self.sessions, key, log_id)
        return plain

    def note_loaded(self, key: SessionListSubkeysKey, log_id: str) -> None:
        """Let the next entries begin a new run on that log, unless a process is known to serve the session still."""
        self.loaded[key["session_id"]] = log_id
        self._plain.pop((key["project_key"], key["session_id"]), None)
        if (run := self.hooked.get(key["session_id"])) and run.has_ended:
            del self.hooked[key["session_id"]]

    async def take_over(self, run: CliRun) -> None:
        """Give a session's entries to a new run from now on, and end the one that had them."""
        earlier, self.hooked[run.key["session_id"]] = self.hooked.get(run.key["session_id"]), run
        if earlier and earlier is not run and not earlier.has_ended:
            await earlier.end()
