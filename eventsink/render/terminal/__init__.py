"""This package prints a transcript: `lookahead` orders entries, `transcript` words them, `screen` lays them out."""
