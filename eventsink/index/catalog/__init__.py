"""The catalog holds rows for sessions, responses and tool calls in SQLite, and catches up with the logs when queried.

`catalog` is the interface, and no SQL is outside this package. `schema` has the tables, and `database` says where they
are kept. `refresh` finds the logs that changed, and `session_rows` and `tool_rows` turn their records into rows.
`cost_queries`, `spend_queries` and `tool_queries` ask the questions, with the help of `sql`.
"""
