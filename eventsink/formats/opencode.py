"""This module imports OpenCode's sessions, which are all in one database."""

from eventsink.formats.common.opencode_database import importer_for

IMPORTER = importer_for("opencode")
