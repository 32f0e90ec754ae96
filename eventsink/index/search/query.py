"""This module parses what a person asked for into phrases and filters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, tzinfo
from functools import cached_property
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import EVENT_CLASSES
from eventsink.events.values import microseconds
from eventsink.index.scope import Patterns, parse_days
from eventsink.index.search.documents import Document, session_facets
from eventsink.index.search.words import can_be_longer, compose, fold, required_spellings
from eventsink.session.many import Names, as_list

Moment = date | str | None
Choices = list[set[str]]  # one of each set must be there

_FEWEST_RANKED = 1_000
_QUOTE = re.compile('["\u201c\u201d]')
_TERM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]|([^\s"\u201c\u201d]+)')


@dataclass(frozen=True)
class SearchQuery:
    """A search query holds the phrases to find and the filters to pass. `since` and `until` are in microseconds.

    With `prefix`, the last word of each phrase may go on, and so may each of `flag_beginnings`.
    """

    phrases: list[tuple[str, ...]]
    of_record: Choices
    of_session: Choices
    since: int | None
    until: int | None
    limit: int
    tool_names: list[str] | None
    prefix: bool
    flag_beginnings: set[str]
    offset: int = 0  # how many of the `limit` best are ranked, but not returned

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
        zone: tzinfo,
        prefix: bool,
    ) -> SearchQuery:
        """Parse a query. A term with punctuation inside, such as a path, is a phrase too. A lone quote is ignored."""
        if not isinstance(text, str):
            raise InvalidArgumentError(f"A query is text, not {type(text).__name__}.")
        if not isinstance(limit, int) or limit < 0:
            raise InvalidArgumentError(f"limit must be a whole number, 0 or more, not {limit!r}.")
        first, last = _parse_period(since, zone)[0], _parse_period(until, zone)[1]
        if first is not None and last is not None and first > last:
            raise InvalidArgumentError(f"since ({since}) is after until ({until}). Swap them.")
        text = compose(text)
        phrases = dict.fromkeys(tuple(fold(quoted or bare).split()) for quoted, bare in _TERM.findall(text))
        filters = {"type": _known_types(as_list(types)), "role": as_list(roles)}
        of_record = [{f"{kind}:{name}" for name in names} for kind, names in filters.items() if names is not None]
        spelled = required_spellings(_QUOTE.sub(" ", text))
        flags = {spelling for spelling in spelled if prefix and spelling.startswith("-")}
        of_record += [{spelling} for spelling in spelled - flags]
        of_session = [{tag} for tag in session_facets(None, tags or {})]
        if workspace:
            names = str(workspace), str(Path(workspace).expanduser().resolve())
            of_session.append({facet for name in names for facet in session_facets(name, {})})
        wanted = [phrase for phrase in phrases if phrase]
        return cls(wanted, of_record, of_session, first, last, limit, as_list(tools), prefix, flags)

    def skipping(self, offset: int) -> SearchQuery:
        """Return the query for the hits that follow the `offset` best."""
        if not isinstance(offset, int) or offset < 0:
            raise InvalidArgumentError(f"offset must be a whole number, 0 or more, not {offset!r}.")
        return replace(self, limit=self.limit + offset, offset=offset)

    @cached_property
    def patterns(self) -> list[re.Pattern[str]]:
        """Each pattern finds one phrase in folded text that has a space added at each end."""
        rest = "[^ ]*" if self.prefix else ""
        return [re.compile(f" {' +'.join(map(re.escape, phrase))}{rest}(?= )") for phrase in self.phrases]

    @cached_property
    def tools(self) -> Patterns:
        return Patterns(self.tool_names)

    @property
    def whole_phrases(self) -> list[tuple[str, ...]]:
        """These are the phrases without their `beginnings`."""
        whole = (phrase[:-1] if self._is_beginning(phrase[-1]) else phrase for phrase in self.phrases)
        return [phrase for phrase in whole if phrase]

    @property
    def beginnings(self) -> list[str]:
        """These words need only begin a word of the record."""
        return [phrase[-1] for phrase in self.phrases if self._is_beginning(phrase[-1])]

    @property
    def matches_needed(self) -> int:
        """This is how many matches to take from an index. It cannot rank by `prefix`, and gives the newest instead."""
        return min(max(self.limit, _FEWEST_RANKED) if self.prefix else self.limit, 2**62)

    def admits(self, document: Document) -> bool:
        """Return whether a record passes the filters and has the spellings. Its words are for `patterns` to check."""
        at = microseconds(document.ts)
        if (self.since is not None and at < self.since) or (self.until is not None and self.until < at):
            return False
        if not (self.tools.matches_all or any(tool in self.tools for tool in document.tools)):
            return False
        facets = document.facets if self.of_record or self.flag_beginnings else set()
        has_flags = all(any(facet.startswith(flag) for facet in facets) for flag in self.flag_beginnings)
        return has_flags and satisfies(facets, self.of_record)

    def _is_beginning(self, last_word: str) -> bool:
        return self.prefix and can_be_longer(last_word)


def satisfies(facets: set[str], choices: Choices) -> bool:
    return not any(map(facets.isdisjoint, choices))


def _known_types(types: list[str] | None) -> list[str] | None:
    for name in types or ():
        if name not in EVENT_CLASSES:
            raise InvalidArgumentError(f"Unknown record type {name!r}. Use one of: {', '.join(EVENT_CLASSES)}.")
    return types


def _parse_period(moment: Moment, zone: tzinfo) -> tuple[int | None, int | None]:
    """Return the first and last microsecond of some days, or of a time. Text that names no zone is in `zone`."""
    if moment is None:
        return None, None
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise InvalidArgumentError(f"The time {moment} has no zone. Give it a tzinfo, or pass a date.")
        return microseconds(moment), microseconds(moment)
    if isinstance(moment, date | str):
        with suppress(InvalidArgumentError):
            first, last = parse_days(moment, zone)
            end = datetime.combine(last, time.max, zone).replace(fold=1)  # the clocks may repeat the day's last hour
            return microseconds(datetime.combine(first, time.min, zone)), microseconds(end)
        with suppress(ValueError):
            parsed = datetime.fromisoformat(str(moment))
            return _parse_period(parsed.replace(tzinfo=parsed.tzinfo or zone), zone)
    raise InvalidArgumentError(
        f"{moment!r} is not a date or a time. Write it as 2026-12-25, 2026-12, 7d, today or 2026-12-25T10:00Z."
    )
