"""The interface that keeps sessions' logs, and the record format that every backend shares."""
