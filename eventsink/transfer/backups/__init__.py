"""This package keeps a folder as a backup of a store. `docs/backup.md` states its rules."""
