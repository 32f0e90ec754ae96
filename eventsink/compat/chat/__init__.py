"""This package stores the conversations of async chat bots by key, as clawft and nanobot do."""

from eventsink.compat.chat.manager import SessionManager
from eventsink.compat.chat.session import ChatSession

__all__ = ["ChatSession", "SessionManager"]
