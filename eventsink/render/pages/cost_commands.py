"""This module writes the commands that list what a cost page has no room for."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from eventsink.index.costs import PERIOD_KEYS
from eventsink.render.pages.cost_shares import Share

_FILTERED_KEYS = ("model", "workspace", "program", "project", "branch")


@dataclass(frozen=True, slots=True)
class CostCommands:
    """These commands keep a page's zone and `filters`, which are values by the name of their option."""

    zone: str
    filters: Mapping[str, Sequence[str]]

    def listing(self, by: str, output: Sequence[str] = ("--sort", "cost")) -> str:
        """Return the command that lists every group."""
        words = ["eventsink", "cost", "--by", by, *output, "--tz", self.zone]
        for name, values in self.filters.items():
            words += [word for value in values if name != "session" for word in (f"--{name}", value)]
        sessions = self.filters["session"]
        return shlex.join([*words, "--", *sessions] if sessions else words)

    def sessions_of(self, key: str, share: Share) -> str:
        """Return the command that lists the sessions of one period or group."""
        if key in (*PERIOD_KEYS, "window"):
            first, last = share.days
            return self._with(since=[first], until=[last]).listing(
                "session" if key in PERIOD_KEYS else "window,session"
            )
        # Some groups have no filter, and a filter ignores case, so the key stays as a column.
        return self._narrowed_to(key, None if share.is_rest else share.name).listing(f"{key},session")

    def _narrowed_to(self, key: str, name: str | None) -> CostCommands:
        if name and key.startswith("tag:") and "=" not in key:
            return self._with(tag=[*dict.fromkeys([*self.filters["tag"], f"{key.removeprefix('tag:')}={name}"])])
        return self._with(**{key: [name]}) if name and key in _FILTERED_KEYS else self

    def _with(self, **filters: Sequence[str]) -> CostCommands:
        return replace(self, filters={**self.filters, **filters})
