"""This is the kit for importing another program's sessions. `docs/importers.md` shows how to use it."""

from eventsink.formats.common.builder import SessionBuilder
from eventsink.formats.common.database import read_database
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate
from eventsink.formats.common.restoring import RestorePlan, SessionToRestore
from eventsink.formats.common.translator import Translator

__all__ = [
    "Candidate",
    "Importer",
    "RestorePlan",
    "SessionBuilder",
    "SessionToRestore",
    "Source",
    "Translator",
    "read_database",
]
