"""This module repairs a damaged log file. It changes no byte of a record, and can be run again after any failure."""

from __future__ import annotations

from contextlib import suppress

from eventsink.events import Gap
from eventsink.storage.backend import MakeSnapshot
from eventsink.storage.chain import START, line_ending
from eventsink.storage.damage import plan_repair
from eventsink.storage.files.writer import FileLogWriter


def repair(log: FileLogWriter, make_snapshot: MakeSnapshot) -> list[Gap]:
    _restore_final_newline(log)
    damage, folder = plan_repair(log), log.folder
    with suppress(FileNotFoundError):
        folder.fs.remove(folder.checkpoint)  # it may count records that are now unreadable
    folder.fs.sync_dir(folder.path)
    if damage.unfinished is not None:
        log.set_aside_tail(damage.unfinished)
    if damage.gaps:
        log.append_repair(damage.last, damage.gaps)
    log.synced = START
    log.rebuild(make_snapshot(log))
    return damage.gaps


def _restore_final_newline(log: FileLogWriter) -> None:
    """Put back the newline that an editor has stripped, if that is all that the last record lacks."""
    ending, size = line_ending(log.synced.hash)[:-1], log.size
    if size == log.synced.offset - 1 >= len(ending) and log.data.read(size - len(ending), len(ending)) == ending:
        log.write_at_end(size, b"\n", sync=True)
