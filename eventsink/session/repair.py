"""Repairing a damaged log, and remaking the files that are derived from one."""

from __future__ import annotations

from contextlib import closing

from eventsink.errors import DamagedLogError
from eventsink.events import Gap
from eventsink.log.append import WritableLog
from eventsink.log.chain import START, Position
from eventsink.log.locks import maintaining
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import CONVERTED_LINE_ENDS, Log, open_log
from eventsink.log.survey import Survey, survey
from eventsink.session.derived import catch_up, rebuild_derived, remove_derived
from eventsink.session.verify import verify


def repair(folder: SessionFolder, *, dry_run: bool) -> list[Gap]:
    """Returns the gaps that it names. It changes no byte of a record, and can be run again after any failure."""
    if not folder.exists():
        raise folder.not_found()
    if verify(folder).ok:  # without the lock, so that a sound session's writer is left in peace
        return []
    if dry_run:
        if folder.fs.stamp(folder.log) is None:
            return [Gap(start=0, end=0, line=1, reason="the log is missing")]
        with open_log(folder) as log:
            return _new_gaps(log)[1]
    with maintaining(folder, "repair"), closing(WritableLog(folder)) as log:
        _restore_final_newline(log)
        found, gaps = _new_gaps(log)
        remove_derived(folder, folder.checkpoint)  # it may count records that are now unreadable
        if found.unfinished is not None:
            log.set_aside_tail(Position(offset=found.unfinished))
        if gaps:
            log.append_repair(found.last, gaps)
        log.synced = START
        rebuild_derived(log)
    return gaps


def rebuild(folder: SessionFolder) -> None:
    """Refuses where `meta.json` is the only evidence of lost records."""
    with maintaining(folder, "rebuild"), open_log(folder) as log:
        state = catch_up(log, None)
        if loss := log.shortfall(state.meta.head):
            raise loss
        rebuild_derived(log, state)


def _new_gaps(log: Log) -> tuple[Survey, list[Gap]]:
    try:
        next(log.forward(), None)  # a newer format is not damage
    except DamagedLogError as error:
        if error.reason == CONVERTED_LINE_ENDS:  # every record would be stepped over, though all can be saved
            raise
    found = survey(log)
    return found, [gap for gap in found.gaps if not log.has_repaired(gap)]


def _restore_final_newline(log: WritableLog) -> None:
    """Editors strip it, and it is all that the last record lacks."""
    synced = log.synced
    if log.size == synced.offset - 1 and log.file.read(synced.offset - 67, 66) == f'{synced.hash}"}}'.encode():
        log.append(log.size, b"\n", sync=True)
