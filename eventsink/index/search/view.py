"""The index as of one commit, and the questions that it answers."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import tantivy
from tantivy import FieldType, Occur, Query

from eventsink.index.search.folder import Files, IndexFolder
from eventsink.index.search.query import Choices, SearchQuery
from eventsink.index.search.schema import SCHEMA, Place, Stamp, read_position, read_stamps, term
from eventsink.log.chain import Position


@dataclass(frozen=True)
class View:
    """It never changes, so threads share it without a lock. It is current while the folder still has `files`."""

    index: tantivy.Index
    searcher: tantivy.Searcher
    stamps: dict[str, Stamp]
    files: Files

    @classmethod
    def open(cls, folder: IndexFolder, stamps: dict[str, Stamp] | None = None) -> View:
        """The caller holds the lock, and gives `stamps` if it has just written them."""
        index = tantivy.Index(SCHEMA, str(folder.path))
        index.config_reader(reload_policy="manual")
        searcher = index.searcher()
        stamps = read_stamps(searcher, Query.all_query()) if stamps is None else stamps
        return cls(index, searcher, stamps, folder.files())

    def position(self, name: str) -> Position:
        ((_, address),) = self.searcher.search(_any_of("position_of", [name]), 1, count=False).hits
        return read_position(self.searcher.doc(address))

    def find(self, query: SearchQuery, names: Collection[str] | None) -> list[tuple[float, Place]]:
        """The best records in the sessions with these folder names, or in all."""
        filters = _facet_filters(query.of_record)
        if names is not None:
            filters.append(_any_of("session", names))
        if query.of_session:
            filters.append(_any_of("session", read_stamps(self.searcher, _all_of(_facet_filters(query.of_session)))))
        if query.since is not None or query.until is not None:
            filters.append(Query.range_query(SCHEMA, "ts", FieldType.Integer, query.since, query.until))
        whole = _all_of([*map(_phrase, query.phrases), *(Query.const_score_query(each, 0) for each in filters)])
        limit = min(query.limit, self.searcher.num_docs)  # tantivy reserves room for `limit` hits, and panics at 0
        hits = self.searcher.search(whole, limit, count=False).hits if limit else []
        return [(score, Place.of(self.searcher.doc(address))) for score, address in hits]


def _phrase(words: tuple[str, ...]) -> Query:
    if len(words) == 1:  # a phrase query of one word panics
        return Query.term_query(SCHEMA, "text", term(words[0]), "freq")
    return Query.phrase_query(SCHEMA, "text", [term(word) for word in words])


def _facet_filters(choices: Choices) -> list[Query]:
    return [_any_of("facet", choice) for choice in choices]


def _any_of(field: str, values: Iterable[str]) -> Query:
    terms = [term(value) for value in values]
    if len(terms) == 1:  # a set query reads all its documents first; this one skips through them
        return Query.term_query(SCHEMA, field, terms[0], "basic")
    return Query.term_set_query(SCHEMA, field, terms)


def _all_of(queries: list[Query]) -> Query:
    return queries[0] if len(queries) == 1 else Query.boolean_query([(Occur.Must, query) for query in queries])
