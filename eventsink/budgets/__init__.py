"""Limits on what a running session may spend."""
