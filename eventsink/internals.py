"""`StoreInternals` holds the parts of a store that the rest of eventsink works with."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from eventsink.session.backends import is_postgres
from eventsink.session.pool import PricedWriters
from eventsink.storage.backend import Backend

if TYPE_CHECKING:  # each loads on first use, so that a program which only records starts quickly
    from eventsink.index.catalog.catalog import Catalog
    from eventsink.index.search.searcher import Searcher


class StoreInternals:
    """These parts are for eventsink's own modules. They are not public API, and any release may change them.

    Read a session through `backend.session(id).read()`, and write one through `writers.borrow(id)`.
    """

    def __init__(self, backend: Backend, prices: Path | None) -> None:
        self.backend = backend
        self.writers = PricedWriters.shared(backend, prices)
        self.prices = self.writers.prices

    @cached_property
    def catalog(self) -> Catalog:
        if is_postgres(self.backend) and not self.backend.address.conflict:  # a conflicting copy has no rows there
            from eventsink.postgres.catalog import PostgresCatalog

            return PostgresCatalog(self.backend, self.prices)
        from eventsink.index.catalog.local import LocalCatalog

        return LocalCatalog(self.backend, self.prices)

    @cached_property
    def searcher(self) -> Searcher:
        from eventsink.index.search.searcher import Searcher

        if not is_postgres(self.backend):
            return Searcher(self.backend)
        from eventsink.postgres.search.index import PostgresSearchIndex

        return Searcher(self.backend, PostgresSearchIndex(self.backend))
