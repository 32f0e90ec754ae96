"""This package helps to test programs and importers that use eventsink."""

from eventsink.testing.importers import check_importer
from eventsink.testing.memory import MemoryFileSystem

__all__ = ["MemoryFileSystem", "check_importer"]
