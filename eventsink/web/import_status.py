"""This module says what the import of `serve --import` is doing, for the screens to show."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ImportStatus:
    """An import is busy, has stopped, or else waits for changes in `places`, which are listed by program."""

    is_busy: bool = False
    percent: int | None = None
    has_stopped: bool = False
    places: dict[str, list[str]] = field(default_factory=dict)

    @property
    def notice(self) -> str | None:
        if self.has_stopped:
            return "The import has stopped, so new sessions will not appear. Start eventsink serve --import again."
        if self.percent is not None:
            return f"Importing your coding agents' sessions, newest first: {self.percent}%. Totals are incomplete."
        return "Looking for your coding agents' sessions…" if self.is_busy else None
