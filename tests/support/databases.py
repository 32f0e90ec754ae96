"""This module makes and changes small SQLite databases, as another program would."""

import shutil
import sqlite3
from contextlib import closing


def change(path, sql="", **tables):
    """Run `sql`, insert each table's rows, which are dicts, and return the database's folder."""
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(sql)
        for table, rows in tables.items():
            for row in rows:
                db.execute(
                    f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
                )
    return path.parent


def changed_copy(folder, target, sql):
    """Copy a folder that holds one database, and run `sql` on the copy."""
    change(next(shutil.copytree(folder, target, copy_function=shutil.copyfile).rglob("*.db")), sql)
    return target
