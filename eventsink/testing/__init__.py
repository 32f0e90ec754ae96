"""This package helps to test programs and importers that use eventsink."""

from eventsink.disk.memory import MemoryFileSystem
from eventsink.testing.importers import check_importer

__all__ = ["MemoryFileSystem", "check_importer"]
