"""The catalog holds rows for sessions, responses and tool calls, and catches up with the logs when queried.

`catalog` is the interface, and `schema` has the tables. `refresh` reads on in the logs that changed, and `session_rows`
and `tool_rows` turn their records into rows. The modules whose names end in `queries` ask the questions. All
their SQL runs on both SQLite and PostgreSQL, with the help of `sql`. `local`, `database` and `sqlite_sql` are for
SQLite alone.
"""
