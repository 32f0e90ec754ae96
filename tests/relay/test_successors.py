"""What a collector keeps and bills when sessions are deleted and used again, and what its reports say is missing."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from itertools import count, product

import pytest
from helpers import files_of, fs_of, texts, user
from hypothesis import given, settings
from hypothesis import strategies as st
from roots import all_bytes
from test_relay_receiver import in_memory, message, messages, receive

import eventsink as es
from eventsink.disk.filesystem import make_dirs
from eventsink.relay.outbox import Outbox
from eventsink.relay.receiver import Receiver
from eventsink.relay.ship_state import ShippedSession
from eventsink.session.masking import mask_log
from eventsink.storage.chain import Cursor


def write(store, *events, session="s"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for event in events:
            sink.bus.emit(session, event)


def paid(dollars, **fields):
    return es.Usage(model="m", cost_usd=dollars, **fields)


def chat(store, text, dollars, session="s", **tags):
    request = es.ModelRequest(model="m")
    events = es.SessionStarted(tags=tags), user(text), request, paid(dollars, request_uuid=request.uuid)
    write(store, *events, session=session)


def said(store):
    return sorted(text for meta in store.sessions() for text in texts(store.session(meta.id).context()))


def named(root, text):
    return [] if isinstance(root, str) else list(root.rglob(f"*{text}*"))


def holds(root, text):
    if isinstance(root, str):
        return [root] * (text.encode() in all_bytes(es.EventStore(root)))
    return [path for path in root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def bill(store, **filters):
    """Return the dollars and whether they are complete, once a budget has agreed with both."""
    report = store.costs(**filters)
    with es.Budget(store, es.EventBus(), 10**9, period="month") as budget:
        status = budget.status()
    assert filters or (status.cost, status.verdict == "within") == (report.total, report.complete)
    return report.total.cost_usd, report.complete


def by_tag(store):
    return {row.keys["tag:who"]: row.cost.cost_usd for row in store.costs("tag:who").rows}


@settings(max_examples=40)
@given(st.lists(st.booleans(), min_size=1, max_size=3), st.data())
def test_each_response_counts_once_in_any_order_through_deletions_and_power_cuts(keeps_usage, data):
    host, central, sent, dollars = in_memory(), in_memory(), [], (2**n for n in count())
    total, expected = 0, []
    for number, keep in enumerate([*keeps_usage, None]):
        chat(host, f"chat {number}", spent := next(dollars), who="ann")
        total += spent
        whole = messages(host, *data.draw(st.sampled_from([(1, 10_000), (900, 500), (10_000, 10_000)])))
        if keep and data.draw(st.booleans()):  # its last records, or all of them, are never shipped
            whole = messages(host)[: data.draw(st.sampled_from([0, -1, -2]))]
        sent += whole
        expected += [f"chat {number}"] if whole else []
        if keep is not None:
            host.delete("s", keep_usage=keep)
    arriving = data.draw(st.permutations(sent + data.draw(st.lists(st.sampled_from(sent), max_size=5))))
    while arriving:
        size = data.draw(st.integers(1, 8))
        Receiver(central.internals.backend).receive(arriving[:size])
        arriving = arriving[size:]
        if data.draw(st.booleans()):
            central = es.EventStore("/root", fs=fs_of(central).after_power_loss())

    assert receive(central, []).ok
    assert (bill(central), by_tag(central), said(central)) == ((total, True), {"ann": total}, expected)
    assert central.costs().total.requests == len(keeps_usage) + 1
    assert all(each.ok for each in central.verify())
    central.delete("s")
    assert (receive(central, sent).records, central.sessions()) == (0, [])


def test_a_successor_is_listed_shown_searched_billed_and_erased_with_its_id(store, root, cli):
    host = in_memory()
    chat(host, "apples", 1, who="ann")
    first = messages(host)
    host.delete("s")
    chat(host, "pears", 10, who="bob")
    name = "s@" + host.session("s").meta.log_id[:12]

    assert receive(store, first + messages(host)).sessions == {"s", name}
    assert {meta.id: meta.tags["who"] for meta in store.sessions()} == {"s": "ann", name: "bob"}
    assert (by_tag(store), bill(store, sessions="s")) == ({"ann": 1, "bob": 10}, (11, True))
    assert [hit.session_id for hit in store.search("pears", sessions="s")] == [name]
    assert "pears" in cli("show", name).stdout
    cli("rm", "s", "--yes")
    assert receive(store, first + messages(host)).withheld == {"s"}
    assert holds(root, "apples") + holds(root, "pears") == []


@pytest.mark.parametrize("name", ["s", "é" * 1024], ids=["short", "long"])
def test_retention_takes_an_old_log_and_leaves_its_successor(store, name):
    host = in_memory()
    write(host, es.Message(role="user", content="old", ts=datetime(2020, 1, 1, tzinfo=UTC)), session=name)
    receive(store, messages(host))
    host.delete(name)
    chat(host, "new", 10, name)
    receive(store, early := messages(host))

    assert store.delete(older_than=timedelta(days=30)) == [name]
    chat(host, "newer", 100, name)
    assert receive(store, messages(host)[len(early) :]).ok
    assert (bill(store), said(store)) == ((110, True), ["new", "newer"])
    store.delete(store.resolve(name))
    assert store.sessions() == []


@pytest.mark.parametrize("is_successor", [False, True])
@pytest.mark.also_on_postgres
def test_spend_counts_after_the_text_is_deleted_here_and_no_text_returns(store, root, is_successor):
    host = in_memory()
    if is_successor:
        chat(host, "SECRET", 0)
        receive(store, messages(host))
        host.delete("s")
    chat(host, "SECRET", 1, who="ann", email="SECRET")
    receive(store, early := messages(host))
    store.delete("s", keep_usage=True, drop_tags="email")
    chat(host, "SECRET again", 10, email="SECRET")
    later = messages(host)[len(early) :]

    assert receive(store, later[::-1] + early[:-1] + messages(host, 10_000, 500)).ok
    assert (bill(store), by_tag(store)["ann"]) == ((11, True), 11)
    chat(host, "SECRET, and never shipped", 100)
    host.delete("s", keep_usage=True)
    chat(host, "a new start", 1000)
    assert receive(store, messages(host)).ok
    assert (bill(store), said(store), holds(root, "SECRET")) == ((1111, True), ["a new start"], [])


@pytest.mark.parametrize(("keep_usage", "dollars"), [(False, 0), (True, 11)])
@pytest.mark.also_on_postgres
def test_a_log_that_arrives_after_its_successor_was_deleted_here_brings_no_text(store, root, keep_usage, dollars):
    host = in_memory()
    chat(host, "SECRET", 1)
    late = messages(host)
    host.delete("s")
    chat(host, "SECRET too", 10)
    receive(store, messages(host))
    store.delete("s", keep_usage=keep_usage)

    assert receive(store, late).ok
    assert (bill(store), holds(root, "SECRET")) == ((dollars, True), [])


def test_a_late_log_changes_no_tag_and_a_context_names_the_same_messages(store):
    host = in_memory()
    write(host, es.SessionStarted(tags={"who": "ann"}), es.Message(role="user", content="old", uuid="same"), paid(1))
    late = messages(host)
    host.delete("s", keep_usage=True)
    kept = es.Message(role="user", content="kept", uuid="same")
    write(host, es.SessionUpdated(tags={"who": "bob"}), kept, user("popped"), es.ContextSet(ranges=["same"]))

    receive(store, late + messages(host))
    assert (texts(store.session("s").context()), by_tag(store)) == (["kept"], {"bob": 1})
    receive(other := in_memory(), messages(host) + late)
    assert (said(other), by_tag(other)) == (["kept", "old"], {"bob": 1})


def test_spend_that_is_added_to_a_log_without_text_is_shipped():
    host = in_memory("one")
    cursor = Cursor((meta := host.session("s").meta).log_id, meta.head)
    outbox = Outbox(host.internals.backend, {"s": ShippedSession("s", cursor)}, None, 10_000)
    host.delete("s", keep_usage=True)
    assert not list(outbox.fragments(outbox.changed()))
    write(host, paid(10))
    assert list(outbox.fragments(outbox.changed()))


def test_a_restored_backup_carries_on_a_successor(store, tmp_path):
    host = in_memory("old")
    receive(store, messages(host))
    host.delete("s")
    chat(host, "new", 10)
    receive(store, early := messages(host))
    assert es.backup(store, tmp_path / "copy").ok
    restored = es.EventStore(shutil.copytree(tmp_path / "copy", tmp_path / "restored"))
    chat(host, "newer", 100)

    assert receive(restored, messages(host)[len(early) :]).ok
    assert (bill(restored), len(restored.delete("s"))) == ((111, True), 2)


def causes(store):
    return [(each.cause, each.session_id) for each in store.costs().uncounted]


@pytest.mark.also_on_postgres
def test_held_records_make_every_form_of_the_report_incomplete_until_the_gap_is_filled(store, cli, tmp_path):
    first, second, third = messages(in_memory("a", "b", "c"))
    chat(store, "other", 10, "other")
    receive(store, [first, third])

    assert (bill(store), bill(store, sessions="other"), causes(store)) == ((11, False), (10, True), [("held", "s")])
    cli("cost", "--html", str(page := tmp_path / "cost.html"), status=1)
    as_json = json.loads(cli("cost", "--json", status=1).stdout)
    for text in (page.read_text(), cli("cost", status=1).stdout, as_json["uncounted"][0]["advice"]):
        assert "ship --from 1" in " ".join(text.split())
    assert "uncounted spend could" in cli("cost", "--budget", "99", status=1).stdout
    receive(store, [second])
    assert bill(store) == (13, True)


@pytest.mark.also_on_postgres
def test_a_conflict_is_named_while_it_has_spend_that_the_session_lacks(store):
    common = in_memory("one")
    left, right = in_memory("left", start=common), in_memory(start=common)
    write(right, user("free"))
    with es.Budget(store, es.EventBus(), 99, period="month") as budget:
        (conflict,) = receive(store, messages(left) + messages(right)).conflicts
        assert (bill(store), budget.status().verdict) == ((2, True), "within")
        write(right, paid(10))
        receive(store, messages(right))
        assert (bill(store), causes(store)) == ((2, False), [("conflict", "s")])
        assert conflict.root in budget.status().error

    es.import_sessions(store, conflict.root)
    assert bill(store) == (12, True)


@pytest.mark.also_on_postgres
def test_spend_that_is_erased_unread_or_set_aside_is_named_until_it_is_dismissed(store, cli):
    first, _, third = messages(in_memory("a", "b", "c"))
    receive(store, [first, third])
    store.delete("s", keep_usage=True)
    third.headers["Eventsink-Wire"] = "2"
    receive(store, [third])

    assert (bill(store), causes(store)) == ((1, False), [("missed", None), ("set_aside", None)])
    for name in ("missed", "set-aside"):
        cli("uncounted", "--dismiss", name.replace("-", "_"))
    assert bill(store) == (1, True)


def test_a_store_without_a_relay_is_not_searched_for_uncounted_spend():
    store, looked_at = in_memory("one"), []
    fs_of(store).before = lambda operation, path: looked_at.append(str(path))
    store.costs()
    assert [path for path in looked_at if "relay" in path or "conflict" in path] == ["/root/relay"]


def mask(store, word="SECRET"):
    store.close()
    mask_log(store.internals.backend.session("s"), lambda event: es.map_text(event, lambda it: it.replace(word, "*")))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_masked_log_is_billed_once(store, is_late):
    host = in_memory()
    chat(host, "SECRET", 1)
    plain = messages(host)
    mask(host)
    chat(host, "more", 10)

    assert receive(store, messages(host) + plain if is_late else plain + messages(host)).ok
    assert (bill(store), said(store)) == ((11, True), ["*" if is_late else "SECRET", "more"])


def test_spend_that_is_added_to_a_masked_log_is_shipped(store):
    host = in_memory("SECRET")
    receive(store, messages(host))
    cursor = Cursor((meta := host.session("s").meta).log_id, meta.head)
    mask(host)
    write(host, paid(10))
    outbox = Outbox(host.internals.backend, {"s": ShippedSession("s", cursor)}, None, 10_000)

    assert receive(store, map(message, outbox.fragments(outbox.changed()))).ok
    assert bill(store) == (11, True)


@pytest.mark.parametrize("is_successor", [False, True])
@pytest.mark.parametrize(("keep_usage", "dollars"), [(False, 0), (True, 11)])
def test_a_masked_log_brings_back_no_text_that_was_deleted_here(store, root, keep_usage, dollars, is_successor):
    host = in_memory()
    if is_successor:
        chat(host, "first", 0)
        receive(store, messages(host))
        host.delete("s")
    chat(host, "PRIVATE SECRET", 1)
    receive(store, messages(host))
    store.delete("s", keep_usage=keep_usage)
    mask(host)
    mask(host, "other")
    chat(host, "PRIVATE again", 10)

    for _ in range(2):
        assert receive(store, messages(host)).ok
        assert (bill(store), holds(root, "PRIVATE")) == ((dollars, True), [])


def set_price(store, dollars):
    """Less than 5 dollars is only part of a price: it has no rate for a web search."""
    rates = f"[models.m]\ninput = {dollars}\noutput = 0\n" + "web_search = 0\n" * (dollars >= 5)
    store.internals.backend.documents.write("prices.toml", rates.encode())
    store.close()


def reprice(store, dollars):
    set_price(store, dollars)
    assert es.reprice(es.EventStore("/root", fs=fs_of(store))).corrections == 1


@pytest.mark.parametrize("is_deleted_here", [False, True])
@pytest.mark.parametrize(("here", "there"), [([5], [5]), ([5], [7]), ([5, 6], [7]), ([5, 6], [5, 8, 9]), ([], [7, 8])])
def test_a_hosts_repricing_takes_the_place_of_the_centres(is_deleted_here, here, there):
    host, central = in_memory(), in_memory()
    write(host, user("hi"), es.Usage(model="m", input_tokens=1_000_000))
    receive(central, messages(host))
    (central if is_deleted_here else host).delete("s", keep_usage=True)
    for dollars in here:
        reprice(central, dollars)
    for dollars in there:
        reprice(host, dollars)

    for _ in range(2):
        assert receive(central, messages(host)).ok
        assert (bill(central), central.costs().total) == ((there[-1], True), host.costs().total)
    reprice(central, 20)
    assert (receive(central, messages(host)).ok, bill(central)) == (True, (20, True))
    reprice(host, 30)
    assert (receive(central, messages(host)).ok, bill(central)) == (True, (30, True))


@pytest.mark.parametrize("is_partly_priced", [False, True])
def test_so_does_a_repricing_of_part_of_a_response(is_partly_priced):
    for here, there in product([[5], [2, 3], [2, 5, 6]], [[7], [2, 7], [3, 4, 5, 8]]):
        host, central = in_memory(), in_memory()
        if is_partly_priced:
            set_price(host, 1)
        write(host, user("hi"), es.Usage(model="m", input_tokens=1_000_000, web_searches=1))
        receive(central, messages(host))
        central.delete("s", keep_usage=True)
        for dollars in here:
            reprice(central, dollars)

        for done, dollars in enumerate(there, 1):
            reprice(host, dollars)
            price = here[-1] if there[:done] == here[:done] else dollars  # the centre has gone on from the same
            for _ in range(2):
                assert receive(central, messages(host)).ok
                assert bill(central) == (price, price >= 5), (here, there)
        reprice(central, 20)
        reprice(host, 30)
        assert (receive(central, messages(host)).ok, bill(central)) == (True, (30, True)), (here, there)


@pytest.mark.parametrize("by_command", [False, True])
@pytest.mark.parametrize("gone", [[0], [1], [0, 1]])
def test_hiding_an_id_takes_its_successors_whichever_were_deleted_before(store, root, cli, gone, by_command):
    host = in_memory()
    for who in "01":
        chat(host, "hi", 1, "zebra", who=who)
        receive(store, messages(host))
        host.delete("zebra")
    for who in gone:
        store.delete(tags={"who": str(who)})

    cli("rm", "zebra", "--hide-id", "--yes") if by_command else store.delete("zebra", hide_id=True)
    assert (store.sessions(), holds(root, "zebra"), named(root, "zebra")) == ([], [], [])


@pytest.mark.parametrize("period", [None, "month"])
def test_a_sessions_budget_counts_its_successors_and_knows_what_is_uncounted(store, period):
    host = in_memory("one")
    chat(store, "other", 1000, "other")
    with es.Budget(store, es.EventBus(), 500, session_id="s", period=period) as budget:
        receive(store, messages(host))
        assert budget.status().cost.cost_usd == 1
        host.delete("s")
        for dollars in (10, 20, 40):
            write(host, paid(dollars))
        first, second, third = messages(host)
        receive(store, [first, third])
        assert (budget.status().cost.cost_usd, budget.status().verdict) == (11, "undecided")
        receive(store, [second])
        assert (budget.status().cost, budget.status().verdict) == (store.costs(sessions=["s"]).total, "within")
        assert budget.status().cost.cost_usd == 71


def arrange(store, host, place):
    """Give the host a session, whose log the store holds as the id itself, as a successor, or only as pending."""
    if place.endswith("successor"):
        chat(host, "first", 0, "zebra")
        receive(store, messages(host))
        host.delete("zebra")
    chat(host, "SECRET", 1, "zebra", email="PRIVATE")
    receive(store, messages(host)[place.startswith("pending") :])


PLACES = ["stored", "successor", "pending", "pending successor"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("hide_id", [False, True])
def test_no_form_of_a_log_that_was_deleted_here_comes_back(store, root, place, hide_id):
    host = in_memory()
    arrange(store, host, place)
    store.delete("zebra", hide_id=hide_id)

    for _ in range(3):
        report = receive(store, messages(host)[::-1])
        assert (report.ok, report.withheld, report.records, report.duplicates) == (True, {"zebra"}, 0, 0)
        assert (store.sessions(), holds(root, "SECRET"), holds(root, "PRIVATE")) == ([], [], [])
        assert not (hide_id and holds(root, "zebra") + named(root, "zebra"))
        host.delete("zebra", keep_usage=True)
    host.delete("zebra")
    chat(host, "a new start", 10, "zebra")
    assert (receive(store, messages(host)).ok, bill(store), said(store)) == (True, (10, True), ["a new start"])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("on_host", [lambda host: None, lambda host: host.delete("zebra", keep_usage=True)])
def test_only_spend_comes_back_of_a_log_whose_text_was_deleted_here(store, root, cli, place, on_host):
    host = in_memory()
    arrange(store, host, place)
    cli("rm", "zebra", "--keep-usage", "--drop-tag", "email", "--yes")
    on_host(host)

    assert receive(store, messages(host)).ok
    assert (bill(store), holds(root, "SECRET"), holds(root, "PRIVATE")) == ((1, "pending" not in place), [], [])


@pytest.mark.also_on_postgres
def test_a_late_log_brings_back_no_tag_that_was_dropped_from_its_successor(store, root):
    host = in_memory()
    chat(host, "one", 1, email="PRIVATE")
    late = messages(host)
    host.delete("s")
    chat(host, "two", 10, email="PRIVATE")
    receive(store, messages(host))
    store.delete("s", keep_usage=True, drop_tags="email")

    assert (receive(store, late).ok, bill(store), holds(root, "PRIVATE")) == (True, (11, True), [])


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.also_on_postgres
def test_deleting_a_successor_by_tag_erases_its_pending_records(store, root, keep_usage):
    host = in_memory()
    arrange(store, host, "successor")
    write(host, paid(10), user("SECRET too"), session="zebra")
    receive(store, messages(host)[-1:])

    store.delete(tags={"email": "PRIVATE"}, keep_usage=keep_usage)
    assert (holds(root, "SECRET"), bill(store)) == ([], (int(keep_usage), not keep_usage))


@pytest.mark.also_on_postgres
def test_a_filter_does_not_bar_a_pending_log_that_it_could_not_judge(store):
    host = in_memory()
    chat(host, "old", 1, who="ann")
    receive(store, messages(host))
    host.delete("s")
    chat(host, "new", 10, who="bob")
    receive(store, messages(host)[1:])

    store.delete(tags={"who": "ann"})
    assert causes(store) == [("missed", None)]
    assert (receive(store, messages(host)).ok, said(store)) == (True, ["new"])


def test_a_rivals_usage_is_still_a_conflict_after_the_text_was_deleted_here(store):
    rival = in_memory("right")
    receive(store, messages(in_memory("left")) + messages(rival))
    for each in (store, rival):
        each.delete("s", keep_usage=True)

    assert len(receive(store, messages(rival)).conflicts) == 1


def leave_empty(store):
    """Leave the session as a process does that is killed before its first write."""
    store.close()
    folder, fs = files_of(store), fs_of(store)
    make_dirs(fs, folder.path)
    fs.open(folder.log, "append").close()


@pytest.mark.parametrize("times", [1, 2])
def test_a_log_is_no_rival_of_an_empty_one_whose_text_was_deleted_here(store, times):
    leave_empty(store)
    for _ in range(times):
        store.delete("s", keep_usage=True)
    host = in_memory("one")

    assert (receive(store, messages(host)).ok, bill(store, sessions="s")) == (True, (1, True))
    host.delete("s", keep_usage=True)
    assert (receive(store, messages(host)).ok, bill(store, sessions="s")) == (True, (1, True))


def test_empty_logs_whose_text_was_deleted_on_their_host_are_successors(store):
    host = in_memory("one")
    for _ in range(2):
        receive(store, messages(host))
        host.delete("s")
        leave_empty(host)
        host.delete("s", keep_usage=True)
        write(host, paid(10))

    assert (receive(store, messages(host)).ok, bill(store), len(store.sessions())) == (True, (21, True), 3)
