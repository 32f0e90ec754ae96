"""One session: writing it, reading it and resuming it."""
