"""This module describes what a repricing did, for the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from eventsink.render.columns import Column, table_lines
from eventsink.render.explanation import exact_dollars
from eventsink.render.text import decimal_places, dollars, one_line, plural
from eventsink.repricing import PriceChange, RepriceReport


def changes_table(report: RepriceReport, room: int | None) -> Iterator[str]:
    by_model: defaultdict[str, list[PriceChange]] = defaultdict(list)
    for change in report.changes:
        by_model[one_line(change.model) + " (inherited)" * change.inherited].append(change)
    models = sorted(by_model)
    places = decimal_places(
        sum((max(each.before_usd, each.after_usd) for each in changes), Decimal(0)) for changes in by_model.values()
    )
    figures = zip(*(_figures(by_model[model], places) for model in models), strict=True)
    titles = "sessions", "responses", "newly priced", "before", "after"
    columns = (Column(title, list(cells)) for title, cells in zip(titles, figures, strict=True))
    return table_lines([Column("model", models, "text"), *columns], room)


def reprice_summary(report: RepriceReport) -> Iterator[str]:
    if report.changes:
        sessions = plural(len({change.session_id for change in report.changes}), "session")
        verb, effect = ("Would append", "would change") if report.dry_run else ("Appended", "changed")
        difference = exact_dollars(report.difference_usd, signed=True)
        yield f"{verb} {plural(report.corrections, 'correction')} to {sessions}. The total {effect} by {difference}."
    else:
        yield "Nothing to correct."
    if report.mended:
        verb = "would be" if report.dry_run else "were"
        yield f"Misread responses that {verb} mended from their raw usage: {report.mended:,}."
    left = {"already right": report.unchanged, "with a reported cost": report.reported, "voided": report.voided}
    if any(left.values()):
        yield f"Responses left alone: {', '.join(f'{count:,} {why}' for why, count in left.items() if count)}."
    for gap in report.missing_prices:
        state = "Kept the old price of" if gap.kept_old_price else "Still no price for"
        yield f"{state} {plural(gap.responses, 'response')} of {one_line(f'{gap.model}: {gap.reason}. {gap.advice}')}"
    if report.skipped_sessions:
        yield f"{plural(len(report.skipped_sessions), 'session')} could not be repriced. Run this again once fixed."


def _figures(changes: list[PriceChange], places: int) -> list[str]:
    responses = sum(change.responses for change in changes)
    newly_priced = sum(change.newly_priced for change in changes)
    before = sum((change.before_usd for change in changes), Decimal(0))
    after = sum((change.after_usd for change in changes), Decimal(0))
    unpriced = sum(change.unpriced for change in changes)
    was = (
        "unpriced"
        if newly_priced + unpriced == responses and not before
        else dollars(before, places) + "+" * bool(newly_priced)
    )
    now = "unpriced" if unpriced and not after else dollars(after, places) + "+" * bool(unpriced)
    return [f"{len(changes):,}", f"{responses:,}", f"{newly_priced:,}", was, now]
