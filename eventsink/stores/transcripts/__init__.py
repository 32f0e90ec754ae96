"""`JsonlSessionStore`: saving and loading whole transcripts."""

from eventsink.formats._transcripts import CompactionNote, CustomMessage, TranscriptMeta
from eventsink.stores.transcripts.migration import MigrationError, SessionMigrator
from eventsink.stores.transcripts.protocol import SessionStore
from eventsink.stores.transcripts.registry import CustomMessageRegistry
from eventsink.stores.transcripts.search import SessionHit
from eventsink.stores.transcripts.store import JsonlSessionStore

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
