"""The file backend, which keeps each session in a folder under a root."""
