"""This package keeps a store in PostgreSQL: its logs, leases, catalog and search index."""

from eventsink.extras import require

require("psycopg", "postgres")
