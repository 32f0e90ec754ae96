"""This module asks the index for the records that probably match a query, and reads their lines.

The best come first, or the newest in a search by prefix.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any, NamedTuple

from eventsink.index.search.query import SearchQuery
from eventsink.index.search.scan import USUAL_LENGTH
from eventsink.postgres.database import Database
from eventsink.postgres.search.tables import as_columns
from eventsink.postgres.search.terms import (
    LONGEST_IN_ORDER,
    as_array,
    beginning_facets,
    facet_terms,
    session_digests,
    tool_facet,
    word_terms,
)

_RANK_ALL_UP_TO = 5_000  # records that have the query's words
_FEWEST_RANKED = 1_000
_FIRST_WINDOW = 5_000  # the newest records
_MOST_TERMS = 32  # more would slow a look-up and hardly narrow it
_BYTES_PER_READ = 4 << 20

_SETTINGS = "SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan"
_LOGS_OF = "SELECT number FROM logs WHERE key = ANY (%({})s::text[])"
# Without MATERIALIZED, the limit would tempt the planner to read the whole table in search of a rare word.
_COUNT = """
    WITH found AS MATERIALIZED (SELECT FROM search_records WHERE {conditions})
    SELECT count(*) FROM (SELECT FROM found LIMIT %(most)s) f"""
_WINDOW_START = "SELECT ts FROM search_records WHERE ts <= %(until)s ORDER BY ts DESC OFFSET %(newest)s LIMIT 1"
# The score is that of `match` in `index/search/scan.py`. `|| '{}'` unpacks a large array once, not for each slice.
_RANK = f"""
    WITH phrases AS MATERIALIZED (SELECT words::integer[] FROM unnest(%(phrases)s::text[]) words)
    SELECT log, start, size, checksum, count(*) OVER () FROM (
        SELECT log, start, size, checksum, ts, length, terms || '{{}}' AS terms FROM search_records
        WHERE {{conditions}} OFFSET 0
    ) r, LATERAL (
        SELECT min(n) AS fewest, sum(2.2::float8 * n / (n + 0.3::float8 + 0.9::float8 * length / {USUAL_LENGTH})) score
        FROM (
            SELECT CASE WHEN length > {LONGEST_IN_ORDER} THEN (terms @> words)::integer
            WHEN cardinality(words) = 1 THEN cardinality(array_positions(terms, words[1]))
            ELSE (
                SELECT count(*) FROM unnest(array_positions(terms, words[1])) i
                WHERE terms[i : i + cardinality(words) - 1] = words
            ) END AS n FROM phrases OFFSET 0
        ) counts
    ) s WHERE coalesce(fewest, 1) > 0 ORDER BY CASE WHEN %(by_score)s THEN score END DESC, ts DESC, start DESC, log
    LIMIT %(most)s"""
# Damage can put a record in the middle of a row.
_LINES = """
    SELECT key, id, (
        SELECT substr(line, (c.start - r.start)::integer + 1, c.size) FROM records r
        WHERE r.log = c.log AND r.start <= c.start ORDER BY r.start DESC LIMIT 1), checksum
    FROM unnest(%(log)s::bigint[], %(start)s::bigint[], %(size)s::integer[], %(checksum)s::bigint[])
    WITH ORDINALITY c (log, start, size, checksum, place) JOIN logs ON number = c.log ORDER BY place"""
_LARGEST = 2**63 - 1


class _IndexedLine(NamedTuple):
    log: int
    start: int
    size: int
    checksum: int


class CandidateRecord(NamedTuple):
    """A candidate is a record that the index names. It has no `line` if the log no longer has what was indexed."""

    key: str
    session_id: str
    line: bytes | None


class Candidates:
    """These are a query's candidates in the sessions with these `keys`, or in all, except the `excluded` ones."""

    def __init__(
        self,
        database: Database,
        index: int,
        query: SearchQuery,
        keys: Collection[str] | None,
        excluded: Collection[str],
    ) -> None:
        self._database, self._limit = database, query.matches_needed
        choices = query.of_record + ([] if query.tool_names is None else [set(map(tool_facet, query.tool_names))])
        words = sorted({word for phrase in query.whole_phrases for word in phrase}, key=len, reverse=True)
        facets = facet_terms(facet for choice in choices if len(choice) == 1 for facet in choice)
        facets += facet_terms(beginning_facets(query.beginnings))
        # A new index is in no statistics, so without `+ 0` the planner would expect few rows and read them all.
        self._conditions = ["index + 0 = %(index)s", "terms @> %(terms)s::integer[]"]
        self._values: dict[str, Any] = {
            "index": index,
            "until": _LARGEST if query.until is None else query.until,
            "terms": as_array([*word_terms(" ".join(words[:_MOST_TERMS])), *facets[:_MOST_TERMS]]),
            "phrases": [as_array(word_terms(" ".join(phrase))) for phrase in query.whole_phrases],
            "by_score": not query.prefix,
        }
        if query.since is not None:
            self._require("ts >= %({})s", query.since)
        if query.until is not None:
            self._require("ts <= %({})s", query.until)
        for choice in choices:
            if len(choice) != 1:
                self._require("terms && %({})s::integer[]", as_array(facet_terms(choice)))
        for choice in query.of_session:
            having = "SELECT log FROM search_logs WHERE index = %(index)s AND facets && %({})s::bytea[]"
            self._require(f"log IN ({having})", session_digests(choice))
        if keys is not None:
            self._require(f"log IN ({_LOGS_OF})", [*keys])
        if excluded:
            self._require(f"log NOT IN ({_LOGS_OF})", [*excluded])

    def __iter__(self) -> Iterator[CandidateRecord]:
        """Yield them all. The first `matches_needed` are read together, and more only if the caller goes on."""
        seen: set[_IndexedLine] = set()
        for attempt in count():
            best = self._best(most := min(self._limit * 4**attempt, _LARGEST))
            yield from self._read([address for address in best if address not in seen])
            seen.update(best)
            if len(best) < most:
                return

    def _require(self, condition: str, value: object) -> None:
        name = f"value{len(self._values)}"
        self._conditions.append(condition.format(name))
        self._values[name] = value

    def _best(self, most: int) -> list[_IndexedLine]:
        """Rank the candidates. Of very many, rank those in a window of the newest records that holds enough."""
        with self._database.transaction() as connection:
            connection.execute(_SETTINGS, prepare=False)
            ((found,),) = self._run(_COUNT, most=_RANK_ALL_UP_TO + 1)
            newest = _FIRST_WINDOW
            while found > _RANK_ALL_UP_TO and (start := self._run(_WINDOW_START, newest=newest)):
                rows = self._run(_RANK, "ts >= %(start)s", most=most, start=start[0][0])
                if rows and rows[0][-1] >= max(most, _FEWEST_RANKED):
                    break
                newest *= 4
            else:
                rows = self._run(_RANK, most=most) if found else []
        return [_IndexedLine(*row[:-1]) for row in rows]

    def _run(self, statement: str, *conditions: str, **values: object) -> list[Any]:
        text = statement.replace("{conditions}", " AND ".join([*self._conditions, *conditions]))
        return self._database.run(text, self._values | values)

    def _read(self, addresses: list[_IndexedLine]) -> Iterator[CandidateRecord]:
        first = size = 0
        for end, address in enumerate(addresses, 1):
            if (size := size + address.size) >= _BYTES_PER_READ or end == len(addresses):
                with self._database.transaction():
                    rows = self._database.run(_LINES, as_columns(addresses[first:end]))
                for key, session_id, line, checksum in rows:
                    yield CandidateRecord(
                        key, session_id.decode(), line if line and zlib.crc32(line) == checksum else None
                    )
                first, size = end, 0
