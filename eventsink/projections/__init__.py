"""Pure folds of records: into meta, cost totals, context and tool calls."""
