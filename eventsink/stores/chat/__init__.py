"""Keyed sessions for async chat bots."""

from eventsink.stores.chat.manager import SessionManager
from eventsink.stores.chat.session import ChatSession

__all__ = ["ChatSession", "SessionManager"]
