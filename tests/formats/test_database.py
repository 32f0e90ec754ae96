import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from eventsink.formats.common import database
from eventsink.importers import read_database

WRITER = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
for line in sys.stdin:
    connection.executescript(line)
    print(flush=True)
connection.close()
"""
SCHEMA = "CREATE TABLE rows (a); CREATE TABLE keys (a); CREATE VIEW shown AS SELECT a FROM keys;"
INSERT = "INSERT INTO rows VALUES (1);"


@contextmanager
def writer(path, mode="WAL"):
    """Yield a function that runs SQL in another process, which has made the tables and one row."""
    with subprocess.Popen([sys.executable, "-Sc", WRITER, path], stdin=-1, stdout=-1, text=True) as process:

        def run(sql):
            print(sql, file=process.stdin, flush=True)
            assert process.stdout.readline()

        run(f"PRAGMA journal_mode = {mode}; {SCHEMA} {INSERT}")
        yield run


@pytest.fixture
def path(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live" / "a?#.db"


def count(select):
    return select("SELECT count(*) AS n FROM rows")[0]["n"]


def files(path):
    return {each.name: (each.read_bytes(), each.stat().st_mtime_ns) for each in path.parent.iterdir()}


def copied(path, *endings):
    (folder := path.parent.with_name("copy")).mkdir()
    with writer(path):
        for ending in ("", *endings):
            shutil.copy(f"{path}{ending}", folder)
    return folder / path.name


def test_another_process_s_log_is_read_at_one_moment_and_no_file_changes(path):
    with writer(path) as run, database.reusing_connections():
        before = files(path)
        assert (read_database(path, ["rows"], count), files(path)) == (1, before)
        assert read_database(path, ["rows"], lambda s: [count(s), run(INSERT), count(s)]) == [1, None, 1]
        assert read_database(path, ["rows"], count) == 2

    assert (read_database(path, ["rows"], count), list(files(path))) == (2, [path.name])


@pytest.mark.parametrize("endings", [["-wal"], ["-wal", "-shm"]])
def test_a_copy_is_read_with_its_log_which_is_opened_once_and_left_alone(path, endings, monkeypatch):
    copy, opened, connect = copied(path, *endings), [], sqlite3.connect
    (link := path.with_name("link.db")).symlink_to(copy)
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **more: opened.append(1) or connect(*args, **more))
    before = files(copy)

    with database.reusing_connections():
        assert [read_database(each, ["rows"], count) for each in (copy, copy, link)] == [1, 1, 1]

    assert (files(copy), opened) == (before, [1])


@pytest.mark.parametrize("spoil", [lambda log: b"", lambda log: log[:100], lambda log: log[:99] + b"?" + log[100:]])
def test_a_log_without_a_whole_transaction_is_not_deleted(path, spoil):
    wal = copied(path, "-wal").with_name(f"{path.name}-wal")
    path.with_name(wal.name).write_bytes(spoil(wal.read_bytes()))
    before = files(path)

    assert (read_database(path, ["rows"], count), files(path)) == (1, before)


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() == 0, reason="permissions do not bind this user")
@pytest.mark.parametrize("endings", [["-wal"], ["-wal", "-shm"]])
def test_a_read_only_folder_is_read(path, endings):
    copy = copied(path, *endings)
    for each in (*copy.parent.iterdir(), copy.parent, path, path.parent):
        each.chmod(0o500)

    assert [read_database(each, ["rows"], count) for each in (copy, path)] == [1, 1]


def test_a_read_without_locks_is_repeated_if_the_program_starts_meanwhile(path):
    def read(select):
        if (found := count(select)) == 1:
            with closing(sqlite3.connect(path, isolation_level=None)) as program:
                program.execute("INSERT INTO rows VALUES (zeroblob(9000))")
        return found

    copied(path)
    assert read_database(path, ["rows"], read) == 2


def test_a_locked_database_is_named(path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_SECONDS", 0)
    with writer(path, "DELETE") as run:
        run("BEGIN EXCLUSIVE")
        with pytest.raises(OSError, match="locked"):
            read_database(path, ["rows"], count)


def test_a_damaged_database_is_named_and_left_alone(path):
    copied(path)
    path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 8192)
    before = files(path)

    with pytest.raises(OSError, match="malformed"):
        read_database(path, ["rows"], count)
    assert files(path) == before


def test_newer_syntax_and_bad_text_do_not_hide_the_rows(path):
    with writer(path) as run:
        run("UPDATE rows SET a = CAST(x'61ff' AS TEXT); PRAGMA writable_schema = ON;")
        run("UPDATE sqlite_master SET sql = sql || ' WITH NEW SYNTAX' WHERE name = 'keys'")

    assert read_database(path, ["rows"], lambda select: select("SELECT a FROM rows")) == [{"a": "a\ufffd"}]


@pytest.mark.parametrize("sql", ["SELECT a FROM keys", "SELECT count(*) FROM keys", "SELECT a FROM shown"])
def test_a_table_that_was_not_named_cannot_be_read(path, sql):
    copied(path)
    with database.reusing_connections():
        read_database(path, ["keys", "shown"], lambda select: select(sql))
        with pytest.raises(OSError, match=r"prohibited|not authorized"):
            read_database(path, ["rows", "shown"], lambda select: select(sql))
