"""This module brings a transcript of an older version up to date."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Protocol

from eventsink.compat.transcripts.entries import Entries, Saveable, interleave, to_drafts, to_entry
from eventsink.compat.transcripts.view import TranscriptView
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events.values import Json
from eventsink.formats.common.transcripts import CUSTOM_MESSAGE, FIRST_VERSION, TranscriptMeta, kind_of


class MigrationError(EventSinkError):
    """This error says that no chain of migrators leads from a transcript's version to the store's."""


class SessionMigrator(Protocol):
    """A migrator is one step from a version of the application's transcripts to a later one."""

    @property
    def source_version(self) -> int:
        """This is the version that the migrator reads."""

    @property
    def target_version(self) -> int:
        """This is the version that the migrator produces. It must be higher than `source_version`."""

    def migrate(self, meta: TranscriptMeta, entries: Entries) -> Saveable:
        """Return `entries` converted to the target version. `meta` is a copy of the transcript's header."""


class Migrations:
    """This class holds a store's migrators. `version` is the current version: the highest that a migrator leads to."""

    def __init__(self, migrators: Iterable[SessionMigrator] = ()) -> None:
        self._by_source: dict[int | None, SessionMigrator] = {}
        for migrator in migrators:
            source, target = migrator.source_version, migrator.target_version
            if target <= source:
                raise InvalidArgumentError(f"A migrator must lead to a later version, not from {source} to {target}.")
            self._by_source.setdefault(source, migrator)
        self.version = max([FIRST_VERSION, *(migrator.target_version for migrator in self._by_source.values())])

    def backward(self, view: TranscriptView) -> tuple[TranscriptMeta, Iterator[Json]]:
        """Return a transcript's meta and its records, last first, at the current version.

        Custom messages bypass the migrators and keep their places.
        """
        meta = view.meta
        if meta.version == self.version:
            return meta, view.backward()
        records = view.records()
        while meta.version != self.version:
            migrator = self._by_source.get(meta.version)
            if migrator is None:
                raise MigrationError(
                    f"Session {meta.id!r} has version {meta.version}, this store has version {self.version}, and no "
                    "migrator leads from one to the other. Pass the application's migrators to with_migrators."
                )
            entries = [to_entry(record) for record in records if not _is_custom_message(record)]
            migrated = [draft.fields for draft in to_drafts(migrator.migrate(replace(meta), entries), None)]
            records = interleave(records, migrated, itemgetter("uuid"), _is_custom_message)
            meta = replace(meta, version=migrator.target_version)
        return meta, reversed(records)


def _is_custom_message(record: Json) -> bool:
    return kind_of(record) == CUSTOM_MESSAGE
