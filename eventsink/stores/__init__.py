"""Whole-transcript and keyed-chat stores, on the same log."""
