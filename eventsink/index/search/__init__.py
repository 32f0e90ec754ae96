"""Full-text search: a tantivy index where one can be kept, and a scan of the logs where not."""
