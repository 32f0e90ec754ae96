"""This module keeps an import that runs unasked, as the web app's does, from undoing what a person chose earlier."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.events import redact_secrets
from eventsink.events.redaction import MASK
from eventsink.retention import is_gone
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.transfer.import_cache import ImportCache
from eventsink.transfer.options import ImportOptions
from eventsink.transfer.watching import ImportWatch
from eventsink.transfer.withheld_text import noted_among, shows_mask, shows_usage_only, was_stripped
from eventsink.transfer.workers import ImportJob


class SortedJobs(NamedTuple):
    """These are the jobs to run `as_asked` and for `usage_only`, and the ids of the sessions that need none."""

    as_asked: list[ImportJob]
    usage_only: list[ImportJob]
    unchanged: list[str]
    deleted: list[str]


def sort_jobs(
    backend: Backend, jobs: Sequence[ImportJob], options: ImportOptions, cache: ImportCache, watch: ImportWatch
) -> SortedJobs:
    """Leave out the deleted sessions, and let those whose text was withheld gain only usage.

    An import that masks may add to a session that was masked before.
    """
    result = SortedJobs([], [], [], [])
    ids = [job.sources[0].session_id for job in jobs]
    noted = noted_among(backend.documents, ids, only_usage=bool(options.redact))
    for session_id, job in zip(ids, jobs, strict=True):
        try:
            if is_gone(session := backend.session(session_id)):
                result.deleted.append(session_id)
            elif options.usage_only or not (session_id in noted or _lacks_text(session, job, options, watch)):
                result.as_asked.append(job)
            else:
                watch.without_text.add(session_id)
                usage, masked = (
                    cache.measure(job.sources, each)[0]
                    for each in (replace(options, usage_only=True), replace(options, redact=redact_secrets))
                )
                if cache.has(job.sources, usage) or cache.has(job.sources, masked):
                    result.unchanged.append(session_id)
                else:
                    result.usage_only.append(job._replace(fingerprint=usage))
        except StorageUnavailableError:
            raise
        except EventSinkError:  # the job meets the same trouble and reports it, and is not remembered as done
            result.usage_only.append(job._replace(fingerprint=""))
    return result


def _lacks_text(session: StoredSession, job: ImportJob, options: ImportOptions, watch: ImportWatch) -> bool:
    """Return whether the log itself shows that text was withheld. It is read in full only once."""
    if not session.exists():
        return False
    with session.read() as log:
        meta = load_state(log).meta
        is_masked = "masked_from" in (log.header() or {})
        if is_masked and not options.redact:
            return True
        has_begun = meta.cost.requests or session.deleted_at()  # a program may write its header before any text
        if has_begun and (not meta.message_count if is_masked else was_stripped(log, meta)):
            return True
        if session.id not in watch.with_text:
            if shows_usage_only(log) or (not options.redact and shows_mask(log) and not _quotes_mask(job)):
                return True
            watch.with_text.add(session.id)
    return False


def _quotes_mask(job: ImportJob) -> bool:
    """Return whether the transcript has the mask among its own words, so that one in the log proves nothing."""
    for path in (path for source in job.sources for path in source.files):
        with suppress(OSError), path.open("rb") as file:
            if any(MASK.encode() in line for line in file):
                return True
    return False
