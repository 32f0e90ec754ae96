"""Every release must read and continue the sessions that the first one stored. Never regenerate those files."""

import asyncio
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from chats import RESUMABLE, KeyedChats, LangGraph, PydanticAI, Transcripts, pydantic_texts, said

from eventsink import EventStore

pytestmark = pytest.mark.files

FROZEN = Path(__file__).parents[1] / "format-1-runtimes" / "root"
APIS = [*RESUMABLE, Transcripts, KeyedChats]


@pytest.fixture
def store(root):
    with EventStore(shutil.copytree(FROZEN, root)) as store:
        yield store


def test_every_session_verifies_and_costs_what_it_did(store):
    assert sorted(meta.id for meta in store.sessions()) == sorted(api.id for api in APIS)
    assert [each.ok for each in store.verify()] == [True] * len(APIS)
    assert (store.costs().total.requests, store.costs().total.cost_usd) == (24, Decimal("0.0086"))


@pytest.mark.parametrize("api", APIS)
def test_its_api_reads_it_back_and_carries_on(store, api):
    chat, session = api(store), store.session(api.id)
    messages, requests = session.meta.message_count, session.meta.cost.requests
    assert chat.history() == said(1, 2)

    chat.turn(3)

    session = store.session(api.id)
    assert chat.history() == [event.text for event in session.context() if event.text] == said(1, 2, 3)
    assert (session.meta.message_count, session.meta.cost.requests) == (messages * 3 // 2, requests * 3 // 2)
    assert session.verify().ok


def test_what_is_saved_beside_the_messages_comes_back(store):
    meta, _, state = Transcripts(store).transcripts.load_full(Transcripts.id)
    assert (meta.title, meta.sequence, state) == ("Weather", 2, {"turn": 2})
    assert KeyedChats(store).session().metadata == {"turn": 2}
    assert pydantic_texts(asyncio.run(PydanticAI(store).capability.message_history(PydanticAI.id))) == said(1, 2)
    graph = LangGraph(store)
    checkpoints = [each.checkpoint["channel_values"].get("messages", []) for each in graph.saver.list(graph.config)]
    assert [len(messages) for messages in checkpoints] == [8, 7, 6, 5, 4, 4, 3, 2, 1, 0]
