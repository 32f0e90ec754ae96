"""A `RerunResult` says how an agent behaved when it was run again, and can fail a test with that."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from eventsink.comparison.differences import Difference
from eventsink.comparison.sessions import Comparison
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.session.reader import SessionReader, stored_session
from eventsink.transfer.fixtures import export_fixture

_MAX_SHOWN = 10
_ACCEPT = "If that is intended, call `accept()` in place of `assert_same()` once, which rewrites the fixture."


@dataclass(frozen=True, slots=True)
class RerunResult:
    """A rerun's result holds the new run, and where it parts from the recording.

    Attributes:
        session: The new run. Its `meta.parent_session_id` names the recording.
        differences: Where the agent behaved otherwise. It is empty if it behaved as it did then.
        not_compared: What could not be compared, in words.
        stopped: Why the rerun ended before the recording did, if it did. That is the last of `differences` too.
        comparison: The aligned turns, and the cost, tokens, time and failures of both runs.
    """

    session: SessionReader
    differences: list[Difference]
    not_compared: list[str]
    stopped: str | None
    comparison: Comparison = field(repr=False)
    _fixture: Path | None = field(repr=False)
    _redact: Redact | None = field(repr=False)

    def assert_same(self) -> None:
        """Raise `AssertionError` with the differences, if there are any."""
        __tracebackhide__ = True  # pytest then shows the test's own line
        if differences := self.differences:
            places = f"{len(differences):,} places" if differences[1:] else "one place"
            shown: list[object] = list(differences)
            if len(shown) > _MAX_SHOWN:  # the last one may say why the rerun stopped
                shown[_MAX_SHOWN - 1 : -1] = [f"… and {len(shown) - _MAX_SHOWN:,} more in the result's `differences`."]
            advice = [_ACCEPT] if self._fixture and not self.stopped else []
            heading = f"The agent differs from its recording in {places}."
            raise AssertionError("\n\n".join([heading, *map(str, shown), *self.not_compared, *advice]))

    def accept(self, path: PathLike | None = None) -> None:
        """Write the new run as a fixture to `path`, or else over the file that was rerun."""
        if self.stopped:
            raise InvalidArgumentError(f"This rerun cannot be accepted, since it stopped early: {self.stopped}")
        if (target := path or self._fixture) is None:
            raise InvalidArgumentError("The recording was not given as a file, so name the path to write.")
        export_fixture(stored_session(self.session), target, overwrite=True, redact=self._redact)
