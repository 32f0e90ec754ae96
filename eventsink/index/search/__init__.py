"""Full-text search uses a tantivy index where one can be kept, and scans the logs where not."""
