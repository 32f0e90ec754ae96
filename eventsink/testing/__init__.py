"""Doubles for your own tests."""

from eventsink.testing.memory import MemoryFileSystem

__all__ = ["MemoryFileSystem"]
