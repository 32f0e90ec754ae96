"""This package keeps the search index in PostgreSQL. `index/search/` decides what matches."""
