"""An `IndexView` is the search index as of one commit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import tantivy
from tantivy import FieldType, Occur, Query

from eventsink.disk.filesystem import make_dirs
from eventsink.index.search.folder import Files
from eventsink.index.search.parts import IndexParts, Part
from eventsink.index.search.query import Choices, SearchQuery
from eventsink.index.search.schema import KEPT_BEGINNING, SCHEMA, RecordAddress, read_cursor, read_versions, term
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version


@dataclass(frozen=True)
class IndexView:
    """A view never changes, so threads share it without a lock. It is current while the folder still has `files`."""

    searcher: tantivy.Searcher
    versions: dict[str, Version | None]
    files: Files

    @classmethod
    def open(cls, parts: IndexParts, versions: dict[str, Version | None] | None = None) -> IndexView:
        """Open the index as it is now. The caller holds the lock, and passes `versions` if it has just written them."""
        searcher = open_index(parts, parts.stored).searcher()
        parts.folder.make_private()
        versions = read_versions(searcher, Query.all_query()) if versions is None else versions
        return cls(searcher, versions, parts.folder.files())

    def cursor(self, key: str) -> Cursor:
        ((_, address),) = self.searcher.search(_any_of("cursor_of", [key]), 1, count=False).hits
        return read_cursor(self.searcher.doc(address))

    def find(self, query: SearchQuery, keys: Collection[str] | None) -> list[tuple[float, RecordAddress]]:
        """Return the best records in the sessions with these keys, or in all, each with its score."""
        limit = min(query.limit, self.searcher.num_docs)  # tantivy reserves room for `limit` hits, and panics at 0
        hits = self.searcher.search(self._translate(query, keys), limit, count=False).hits if limit else []
        return [(score, RecordAddress.of(self.searcher.doc(address))) for score, address in hits[query.offset :]]

    def newest(self, query: SearchQuery, keys: Collection[str] | None) -> Iterator[RecordAddress]:
        """Yield the records that may match a search by prefix, newest first.

        tantivy's own queries for a phrase that ends in a prefix try only so many words, and would miss matches.
        """
        wanted, done, page = self._translate(query, keys), 0, query.matches_needed
        while page := min(page, self.searcher.num_docs - done):
            hits = self.searcher.search(wanted, page, count=False, order_by_field="ts", offset=done).hits
            yield from (RecordAddress.of(self.searcher.doc(address)) for _, address in hits)
            done, page = done + page, 4 * page if len(hits) == page else 0

    def keys_with(self, facets: Collection[str]) -> set[str]:
        """Return the keys of the sessions in which a record has one of these facets."""
        return {key for key, count in self.searcher.terms_with_prefix("session", "", _any_of("facet", facets)) if count}

    def _translate(self, query: SearchQuery, keys: Collection[str] | None) -> Query:
        filters = _facet_filters(query.of_record)
        filters += (Query.regex_query(SCHEMA, "text", f"{word[:KEPT_BEGINNING]}.*") for word in query.beginnings)
        if not query.tools.matches_all:
            known = (facet for facet, _ in self.searcher.terms_with_prefix("facet", "tool:"))
            filters.append(_any_of("facet", [facet for facet in known if facet.removeprefix("tool:") in query.tools]))
        if keys is not None:
            filters.append(_any_of("session", keys))
        if query.of_session:
            filters.append(_any_of("session", read_versions(self.searcher, _all_of(_facet_filters(query.of_session)))))
        if query.since is not None or query.until is not None:
            filters.append(Query.range_query(SCHEMA, "ts", FieldType.Integer, query.since, query.until))
        return _all_of([*map(_phrase, query.whole_phrases), *(Query.const_score_query(each, 0) for each in filters)])


def open_index(parts: IndexParts, shown: list[Part]) -> tantivy.Index:
    """Open some of the parts as one index."""
    make_dirs(parts.folder.root.fs, parts.folder.path)
    parts.show(shown)
    index = tantivy.Index(SCHEMA, str(parts.folder.path))
    index.config_reader(reload_policy="manual")
    return index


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
