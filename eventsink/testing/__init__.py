"""This package holds test doubles for your own tests."""

from eventsink.testing.memory import MemoryFileSystem

__all__ = ["MemoryFileSystem"]
