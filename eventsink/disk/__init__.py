"""File operations that any part of eventsink may use. Nothing here knows what a session is."""
