"""This package writes HTML pages that are complete in one file."""
