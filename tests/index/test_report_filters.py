import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
import tzlocal
from helpers import user

import eventsink as es
from eventsink.index import scope
from eventsink.render.tables import cost_caveats, cost_table
from eventsink.render.text import cost_column

pytestmark = pytest.mark.also_on_postgres


def at(day, second=0):
    return datetime(2026, 2, day, 12, tzinfo=UTC) + timedelta(seconds=second)


def spend(dollars, ts, **fields):
    return es.Usage(model="m", cost_usd=dollars, input_tokens=1, ts=ts, **fields)


def emit(store, session_id, *events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for event in events:
            sink.bus.emit(session_id, event)


def sums(report):
    return {tuple(row.keys.values()): row.cost.cost_usd for row in report.rows}


@pytest.fixture
def team(store):
    def call(second):
        return es.Message(role="assistant", content=[es.ToolCall(id=str(second), name="t")], ts=at(1, second))

    start = es.SessionStarted(workspace="/src/Shop", program="codex", metadata={"branch": "main"}, ts=at(1))
    switch = es.SessionUpdated(metadata={"branch": "fix/tax"}, ts=at(1, 20))
    emit(store, "shop", start, spend(1, at(1, 10)), call(10), switch, call(30), spend(2, at(1, 30)))
    start = es.SessionStarted(workspace="C:\\work\\blog\\", program="gemini", ts=at(10))
    emit(store, "blog", start, user("Write a post.", ts=at(10)), spend(4, at(10)), spend(8, at(20)))
    emit(store, "bare", spend(16, at(28)))
    return store


def test_each_response_counts_under_its_program_project_and_the_branch_of_its_time(team):
    assert sums(team.costs("program,project,branch")) == {
        ("codex", "Shop", "fix/tax"): 2,
        ("codex", "Shop", "main"): 1,
        ("gemini", "blog", None): 12,
        (None, None, None): 16,
    }


@pytest.mark.parametrize(
    ("filters", "dollars", "sessions", "calls"),
    [
        ({"projects": "shop"}, 3, ["shop"], 2),
        ({"projects": ["b*", "nothing"]}, 12, ["blog"], 0),
        ({"programs": "CODEX"}, 3, ["shop"], 2),
        ({"branches": "fix/*"}, 2, ["shop"], 1),
        ({"branches": "main", "programs": "gemini"}, 0, [], 0),
        ({"since": "2026-02-11", "until": "2026-02-27"}, 8, ["blog"], 0),
        ({"since": "2026-02", "until": "2026-02"}, 31, ["bare", "blog", "shop"], 2),
        ({"until": "2026-02-01", "tz": "Pacific/Kiritimati"}, 0, [], 0),
    ],
)
def test_costs_lists_and_tools_take_the_same_filters(team, filters, dollars, sessions, calls):
    audit = es.ToolAudit(team, **filters)

    assert team.costs(**filters).total.cost_usd == dollars
    assert [meta.id for meta in team.sessions(**filters)] == sessions
    assert audit.report().total.calls == len(list(audit.calls())) == calls


def test_a_session_of_the_first_release_has_its_program_and_branch_inferred(store):
    prompt = user("Hi.", native={"gitBranch": "dev"}, native_format="claude-code", ts=at(1))
    emit(store, "claude", prompt, spend(1, at(1)))
    start = es.SessionStarted(metadata={"codex": {"git_branch": "feat"}}, ts=at(1))
    emit(store, "codex", start, spend(2, at(1), native_format="codex"))

    assert sums(store.costs("program,branch")) == {("claude-code", "dev"): 1, ("codex", "feat"): 2}
    emit(store, "claude", es.SessionUpdated(program="claude-agent-sdk"))
    assert [meta.is_program_inferred for meta in store.sessions(programs="claude-agent-sdk")] == [False]


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2024-02", "2024-02-01", "2024-02-29"),
        ("Today", "2026-03-02", "2026-03-02"),
        ("yesterday", "2026-03-01", "2026-03-01"),
        ("7d", "2026-02-23", "2026-02-23"),
        (" 2w", "2026-02-16", "2026-02-16"),
    ],
)
def test_days_are_written_as_people_say_them(monkeypatch, text, first, last):
    monkeypatch.setattr(scope, "now", lambda: datetime(2026, 3, 1, 20, tzinfo=UTC))
    days = scope.Days(text, text, "Asia/Tokyo")

    assert (days.since, days.until) == (date.fromisoformat(first), date.fromisoformat(last))


@pytest.mark.parametrize("text", ["2026-13", "0000-01", "99999999999d", "7", "last week", ""])
def test_what_is_not_a_day_is_refused_with_the_forms_that_are(text):
    with pytest.raises(es.InvalidArgumentError, match="7d, 2w, today"):
        scope.Days(text, None, "UTC")


def test_the_local_zone_has_its_changes_of_the_clocks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Paris")
        tzlocal.reload_localzone()
        zone = scope.parse_zone("local")
    tzlocal.reload_localzone()

    assert zone == ZoneInfo("Europe/Paris")


def test_the_commands_take_the_zone_from_the_environment_and_name_it(team, cli, monkeypatch):
    monkeypatch.setenv("EVENTSINK_TZ", "Pacific/Kiritimati")

    days, listed = cli("cost", "--by", "day", "--project", "shop").stdout, cli("ls", "--since", "2026-02-28").stdout

    assert days.startswith("day (Pacific/Kiritimati)")
    assert "2026-02-02" in days
    assert "updated (Pacific/Kiritimati)" in listed
    assert json.loads(cli("cost", "--tz", "UTC", "--json").stdout)["tz"] == "UTC"
    assert "$3" in cli("cost", "--explain", "shop").stdout


def test_the_top_sessions_are_named_and_add_up_with_the_rest(team, cli):
    lines = [line.split() for line in cli("cost", "--top", "2").stdout.splitlines()]
    data = json.loads(cli("cost", "--top", "1", "--sort", "tokens", "--json").stdout)

    assert [(line[0], line[-1]) for line in (lines[4], lines[6])] == [("1", "$3.0000"), ("total", "$31.0000")]
    assert (lines[2][0], lines[3][:6]) == ("bare", ["blog", "Write", "a", "post.", "blog", "gemini"])
    assert data["sessions"] == {"blog": {"name": "Write a post.", "project": "blog", "program": "gemini"}}
    assert (data["rest"]["groups"], data["rest"]["cost_usd"], data["total"]["cost_usd"]) == (2, "19", "31")
    assert "leaves out 2 groups, which cost $15" in cli("cost", "--top", "1", "--csv").stderr


def test_amounts_in_a_column_have_one_precision_and_never_read_as_zero():
    costs = [es.CostTotals(cost_usd=Decimal(each)) for each in ("1234.5", "0.25", "0.004", "0")]
    costs[1].lower_bound_requests = 1

    assert cost_column(costs) == ["$1,234.50 ", "$0.25+", "<$0.01 ", "$0.00 "]


def test_each_cause_of_a_lower_bound_is_counted_after_its_corrections(store):
    early = [spend(n, at(1), lower_bound=True, note="the transcript lacks the final output count") for n in (1, 2, 4)]
    cut = spend(8, at(2), lower_bound=True, note="the response broke off")
    emit(store, "s", *early, cut, spend(16, at(2)), spend(32, at(2), lower_bound=True))
    store.costs()
    settled = es.UsageCorrection(usage_uuid=early[0].uuid, lower_bound_requests=-1)
    emit(store, "s", settled, es.UsageCorrection(usage_uuid=cut.uuid, cost_usd=64))

    report = store.costs("day")

    causes = [(each.cause, each.requests, each.cost_usd) for each in report.lower_bounds]
    assert causes == [("early_count", 2, 6), ("broke_off", 1, 72), ("other", 1, 32)]
    assert [each.cause for each in store.costs(until="2026-02-01").lower_bounds] == ["early_count"]
    assert "(2 requests, $6.0000 recorded). Input and caching are exact." in cost_caveats(report)[1]
    assert [line.split()[1:3] for line in cost_table(report, None, blocks=False)][2:4] == [["3", "2"], ["3", "2"]]
