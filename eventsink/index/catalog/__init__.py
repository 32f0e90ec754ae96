"""The catalog: a summary of each session, kept in SQLite and caught up from the logs when it is queried."""
