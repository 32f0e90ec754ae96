"""This module imports Kilo CLI's sessions. Kilo is built on OpenCode, and has its tables."""

from eventsink.formats.common.opencode_database import importer_for

IMPORTER = importer_for("kilo")
