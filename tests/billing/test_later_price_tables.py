"""Each test changes the installed genai-prices as a later release might."""

from datetime import UTC, datetime
from decimal import Decimal, localcontext

import pytest
from genai_prices import types
from genai_prices.data import providers

import eventsink as es
from eventsink.billing import list_prices
from eventsink.billing.causes import UNREADABLE_TABLE, NoPriceError
from eventsink.billing.rates import Request

WHEN = datetime(2026, 6, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def nothing_confirmed(monkeypatch):
    monkeypatch.setattr(list_prices, "_confirmed", set())


def rename_a_rate(patch):
    patch.setitem(list_prices._PRICE_KEYS, "cache_read", "former_name")  # its tokens would cost as much as input


def hide_the_rates(patch):
    patch.setattr(list_prices, "vars", lambda _: {}, raising=False)  # as with slots: the model would look free


def change_the_unit(patch):
    own = types.calc_unit_price
    patch.setattr(types, "calc_unit_price", lambda *arguments: own(*arguments) * 1000)


def remove_a_method(patch):
    patch.delattr(types.ModelInfo, "get_prices")


@pytest.mark.parametrize("change", [rename_a_rate, hide_the_rates, change_the_unit, remove_a_method])
def test_a_changed_genai_prices_leaves_a_cost_marked_until_it_is_repriced(store, emit, change):
    usage = es.Usage(model="gpt-4o", ts=WHEN, input_tokens=1000, cache_read_tokens=2000)
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        emit("s", usage)
        (unpriced,) = store.costs().unpriced

    assert (unpriced.cause, unpriced.reason, unpriced.requests) == ("price_table", UNREADABLE_TABLE, 1)
    es.reprice(store)
    assert (store.costs().total.cost_usd, store.costs().unpriced) == (Decimal("0.005"), [])


def test_every_listing_of_the_installed_version_can_be_read():
    notes = set()
    for provider, model in [(each, model) for each in providers for model in each.models]:
        for tier in (None, "batch", "flex", "priority", "fast") if model.price_variants else (None,):
            for prompt in (0, 300_000):
                try:
                    with localcontext(prec=3):  # the host's own
                        list_prices.list_rates(Request(model.id, provider.id, tier, None, WHEN, prompt, None))
                except NoPriceError as reason:
                    notes.add((str(reason), provider.id, model.id))

    assert len(list_prices._confirmed) > 2000
    assert [note for note in notes if note[0] == UNREADABLE_TABLE] == []
