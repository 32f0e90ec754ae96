"""Keyed sessions for async chat bots."""

from eventsink.compat.chat.manager import SessionManager
from eventsink.compat.chat.session import ChatSession

__all__ = ["ChatSession", "SessionManager"]
