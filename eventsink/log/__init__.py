"""Bytes on disk: paths, the hash chain, appending, scanning and locks."""
