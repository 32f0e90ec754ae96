"""This module parses what a person asked for into phrases and filters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import cached_property
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import EVENT_CLASSES
from eventsink.events.values import microseconds
from eventsink.index.search.documents import session_facets
from eventsink.index.search.words import compose, fold, required_spellings
from eventsink.session.many import Names, as_list

Moment = date | str | None
Choices = list[set[str]]  # one of each set must be there

_QUOTE = re.compile('["\u201c\u201d]')
_TERM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]|([^\s"\u201c\u201d]+)')


@dataclass(frozen=True)
class SearchQuery:
    """A search query holds the phrases to find and the filters to pass. `since` and `until` are in microseconds."""

    phrases: list[tuple[str, ...]]
    of_record: Choices
    of_session: Choices
    since: int | None
    until: int | None
    limit: int

    @classmethod
    def parse(
        cls,
        text: str,
        types: Names,
        roles: Names,
        tools: Names,
        workspace: PathLike | None,
        tags: Mapping[str, str] | None,
        since: Moment,
        until: Moment,
        limit: int,
    ) -> SearchQuery:
        """Parse a query. A term with punctuation inside, such as a path, is a phrase too. A lone quote is ignored."""
        if not isinstance(text, str):
            raise InvalidArgumentError(f"A query is text, not {type(text).__name__}.")
        if not isinstance(limit, int) or limit < 0:
            raise InvalidArgumentError(f"limit must be a whole number, 0 or more, not {limit!r}.")
        first, last = _parse_moment(since, time.min), _parse_moment(until, time.max)
        if first is not None and last is not None and first > last:
            raise InvalidArgumentError(f"since ({since}) is after until ({until}). Swap them.")
        text = compose(text)
        phrases = dict.fromkeys(tuple(fold(quoted or bare).split()) for quoted, bare in _TERM.findall(text))
        filters = {"type": _known_types(as_list(types)), "role": as_list(roles), "tool": as_list(tools)}
        of_record = [{f"{kind}:{name}" for name in names} for kind, names in filters.items() if names is not None]
        of_record += [{spelling} for spelling in required_spellings(_QUOTE.sub(" ", text))]
        of_session = [{tag} for tag in session_facets(None, tags or {})]
        if workspace:
            names = str(workspace), str(Path(workspace).expanduser().resolve())
            of_session.append({facet for name in names for facet in session_facets(name, {})})
        return cls([phrase for phrase in phrases if phrase], of_record, of_session, first, last, limit)

    @cached_property
    def patterns(self) -> list[re.Pattern[str]]:
        """Each pattern finds one phrase in folded text that has a space added at each end."""
        return [re.compile(f" {' +'.join(map(re.escape, phrase))}(?= )") for phrase in self.phrases]

    def covers(self, moment: datetime) -> bool:
        at = microseconds(moment)
        return (self.since is None or self.since <= at) and (self.until is None or at <= self.until)


def satisfies(facets: set[str], choices: Choices) -> bool:
    return not any(map(facets.isdisjoint, choices))


def _known_types(types: list[str] | None) -> list[str] | None:
    for name in types or ():
        if name not in EVENT_CLASSES:
            raise InvalidArgumentError(f"Unknown record type {name!r}. Use one of: {', '.join(EVENT_CLASSES)}.")
    return types


def _parse_moment(moment: Moment, time_of_day: time) -> int | None:
    """Return a date or a time in microseconds. A date, and text that names no zone, are in UTC."""
    if moment is None:
        return None
    if isinstance(moment, str):
        with suppress(ValueError):
            return _parse_moment(date.fromisoformat(moment), time_of_day)
        with suppress(ValueError):
            parsed = datetime.fromisoformat(moment)
            return microseconds(parsed.replace(tzinfo=parsed.tzinfo or UTC))
    elif isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise InvalidArgumentError(f"The time {moment} has no zone. Give it a tzinfo, or pass a date.")
        return microseconds(moment)
    elif isinstance(moment, date):
        return microseconds(datetime.combine(moment, time_of_day, UTC))
    raise InvalidArgumentError(f"{moment!r} is not a date or a time. Write it as 2026-12-25 or 2026-12-25T10:00Z.")
