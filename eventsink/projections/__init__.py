"""These are pure folds of a log's records: the meta, the lanes' contexts and the tool calls."""
