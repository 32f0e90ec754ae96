"""This package saves and loads whole transcripts, as Swink's session store does."""

from eventsink.compat.transcripts.migration import MigrationError, SessionMigrator
from eventsink.compat.transcripts.protocol import SessionStore
from eventsink.compat.transcripts.registry import CustomMessageRegistry
from eventsink.compat.transcripts.search import SessionHit
from eventsink.compat.transcripts.store import JsonlSessionStore
from eventsink.formats.common.transcripts import CompactionNote, CustomMessage, TranscriptMeta

__all__ = [
    "CompactionNote",
    "CustomMessage",
    "CustomMessageRegistry",
    "JsonlSessionStore",
    "MigrationError",
    "SessionHit",
    "SessionMigrator",
    "SessionStore",
    "TranscriptMeta",
]
