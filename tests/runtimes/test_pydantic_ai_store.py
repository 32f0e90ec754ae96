"""`EventSinkConversationStore` behaves as Pydantic AI's own in-memory store does."""

import asyncio
import random
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic_ai import Conversation, DeferredToolRequests, UserError
from pydantic_ai.conversation_store import ConversationConflict, ConversationRecord, InMemoryConversationStore
from pydantic_ai.messages import (
    CompactionPart,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.usage import RequestUsage, RunUsage
from roots import edit_log

from eventsink.errors import EventSinkError
from eventsink.runtimes.pydantic_ai import EventSinkConversationStore
from eventsink.runtimes.pydantic_ai.payloads import split

run = asyncio.run


@pytest.fixture
def ours(store):
    return EventSinkConversationStore(store)


@pytest.fixture(params=["in memory", "eventsink"])
def either(request, ours):
    return ours if request.param == "eventsink" else InMemoryConversationStore()


def exchange(text):
    usage = RequestUsage(input_tokens=100, output_tokens=10)
    return [ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart(text)], usage=usage, model_name="gpt-4o")]


def saved(conversations, *texts, conversation_id="c", scope=None):
    messages = [message for text in texts for message in exchange(text)]
    conversation = Conversation(messages=messages, conversation_id=conversation_id)
    return conversation, run(conversations.save(conversation, scope=scope))


def test_a_conversation_comes_back_whole(either):
    call = ToolCallPart("pay", '{"amount": 1}', "call_1", id="fc_1", provider_name="openai")
    conversation = Conversation(
        messages=[*exchange("hi \ud800"), ModelRequest([]), ModelResponse([ThinkingPart("", signature="s"), call])],
        usage=RunUsage(requests=2, tool_calls=1, input_tokens=5, cost=Decimal("0.10"), details={"x": 1}),
        deferred_tool_requests=DeferredToolRequests(approvals=[call], metadata={"call_1": {"why": "large"}}),
    )

    entries = run(either.save(conversation))

    assert run(either.load(conversation.conversation_id)) == conversation
    assert run(either.load(conversation.conversation_id, limit=1)).messages == conversation.messages[-1:]
    assert [run(either.read_entry(entry.id)) for entry in entries] == entries
    assert run(either.load("unknown")) is None


def test_stale_writes_conflict_and_leave_nothing(either):
    conversation, _ = saved(either, "a")
    stale = run(either.load("c"))
    conversation.messages += exchange("b")
    run(either.save(conversation))
    stale.messages += exchange("lost")

    for write in (
        either.save(stale),
        either.save(Conversation(conversation_id="c")),
        either.save(deepcopy(conversation), scope="another"),
        either.branch("c", at=0, expected_revision=stale.revision),
        either.fork("c", new_conversation_id="c"),
        either.delete_record("c", expected_revision=stale.revision),
        either.write_details("c", {"title": "x"}, expected_revision=stale.revision),
        either.write_details("c", {"title": "x"}, expected_revision=conversation.revision, expected={"title": "y"}),
        either.write_record(ConversationRecord(conversation_id="d", head_id="gone"), expected_revision=None),
    ):
        with pytest.raises(ConversationConflict):
            run(write)

    assert run(either.load("c")) == conversation
    assert [record.conversation_id for record in run(either.list_conversations())] == ["c"]


def test_one_of_many_simultaneous_saves_wins(either):
    saved(either, "a")
    copies = [run(either.load("c")) for _ in range(5)]

    async def main():
        for copy in copies:
            copy.messages += exchange("b")
        return await asyncio.gather(*map(either.save, copies), return_exceptions=True)

    assert sum(isinstance(outcome, ConversationConflict) for outcome in run(main())) == 4
    assert len(run(either.load("c")).messages) == 4


def test_a_save_never_undoes_an_update(either):
    saved(either, "a")
    record = run(either.read_record("c"))
    run(either.update("c", title="Trip", metadata={"model": "x"}))

    run(either.write_record(replace(record, revision="next"), expected_revision=record.revision))

    assert run(either.read_record("c")) == replace(record, revision="next", title="Trip", metadata={"model": "x"})


def test_a_fork_outlives_its_source(either):
    _, entries = saved(either, "a", "b")
    run(either.fork("c", at=2, new_conversation_id="d"))

    run(either.delete("c"))

    assert run(either.load_entries("d")) == entries[:2]
    assert run(either.read_entry(entries[1].id)) == entries[1]
    with pytest.raises(KeyError):
        run(either.read_entry(entries[2].id))


def test_sessions_show_titles_scopes_forks_and_branches(store, ours):
    conversation, _ = saved(ours, "a", "b", scope="acme")
    run(ours.update("c", title="Trip"))
    run(ours.fork("c", new_conversation_id="d"))
    run(ours.branch("c", at=2, expected_revision=conversation.revision))

    assert [event.text for event in store.session("c").context()] == ["a", "a"]
    assert (store.session("c").meta.name, store.session("d").meta.parent_session_id) == ("Trip", "c")
    run(ours.delete("c"))
    assert store.session("c").context() == []
    assert store.costs(tags={"scope": "acme"}).total.requests == 2
    store.delete("c")
    assert (run(ours.load("c")), len(run(ours.load("d")).messages)) == (None, 4)
    assert saved(ours, "new")[0] == run(ours.load("c"))


@pytest.mark.files  # PostgreSQL's catalog has its rows from the append, and need not read the log
def test_an_unreadable_session_is_not_taken_for_a_missing_entry(store, ours, capfd, caplog):
    _, entries = saved(ours, "precious")
    store.close()
    assert run(EventSinkConversationStore(store).read_entry(entries[0].id)) == entries[0]
    edit_log(store, "c", b"precious", b"tampered")

    with pytest.raises(EventSinkError, match=r"cannot be read\. 'c'"):
        run(EventSinkConversationStore(store).read_entry(entries[0].id))
    capfd.readouterr()
    assert run(ours.list_conversations()) == []
    assert "may lack one" in caplog.text + capfd.readouterr().err


def test_processes_that_race_lose_no_turn(store, ours, spawn):
    code = """
        import asyncio
        from pydantic_ai import Conversation
        from pydantic_ai.conversation_store import ConversationConflict
        from pydantic_ai.messages import ModelRequest
        from eventsink.runtimes.pydantic_ai import EventSinkConversationStore

        async def main():
            conversations, turn, conflicts = EventSinkConversationStore(store), 0, 0
            conversation = await conversations.load("c")
            print("loaded")
            input()
            while turn < 15:
                conversation.messages.append(ModelRequest.user_text_prompt(f"{sys.argv[1]}{turn}"))
                try:
                    await conversations.save(conversation)
                    turn += 1
                except ConversationConflict:
                    conversation, conflicts = await conversations.load("c"), conflicts + 1
            print(conflicts)

        asyncio.run(main())
    """
    saved(ours)
    children = [spawn(code, name) for name in "xy"]
    assert [child.stdout.readline() for child in children] == ["loaded\n"] * 2
    for child in children:
        print(file=child.stdin, flush=True)

    assert sum(int(child.stdout.read()) for child in children) >= 1
    texts = [message.parts[0].content for message in run(ours.load("c")).messages]
    assert sorted(texts) == sorted(f"{name}{turn}" for name in "xy" for turn in range(15))
    assert store.session("c").meta.message_count == 30


class Player:
    """This class runs a seed's operations on a store, and reports results with generated ids replaced by numbers."""

    def __init__(self, conversations, seed):
        self.store, self.random, self.held = conversations, random.Random(seed), []
        self.numbers, self.entry_ids = {None: None}, ["unknown"]

    async def step(self):
        action = self.random.choice([*[self.save] * 4, self.load, self.load, self.branch, self.fork, self.other])
        try:
            outcome = await action(self.random.choice("abc"), self.random.choice([None, None, None, "s", "t"]))
        except (UserError, KeyError) as error:
            outcome = type(error)
        records = await self.store.list_conversations()
        histories = [self.entries(await self.store.load_entries(each.conversation_id)) for each in records]
        return outcome, [self.record(each) for each in records], histories

    async def save(self, name, scope):
        pick = self.random
        is_new = not self.held or pick.random() < 0.25
        conversation = Conversation(conversation_id=name) if is_new else pick.choice(self.held[-2:])
        if conversation.messages and pick.random() < 0.3:
            conversation.messages[pick.randrange(len(conversation.messages))] = self.message()
        if pick.random() < 0.2:
            conversation.messages, conversation.new_message_index = conversation.messages[pick.randrange(3) :], None
        conversation.messages += [self.message() for _ in range(pick.randrange(4))]
        conversation.usage = RunUsage(requests=pick.randrange(9))
        pause = DeferredToolRequests(calls=[ToolCallPart("t", {}, pick.choice("xy"))])
        conversation.deferred_tool_requests = pick.choice([None, None, pause])
        entries = await self.store.save(conversation, scope=scope)
        self.entry_ids += [entry.id for entry in entries]
        self.held.append(conversation)
        return self.entries(entries)

    async def load(self, name, scope):
        return self.hold(await self.store.load(name, limit=self.random.choice([None, None, 0, 1, 3]), scope=scope))

    async def branch(self, name, scope):
        record = await self.store.read_record(name)
        revision = record.revision if record and self.random.random() < 0.8 else "stale"
        return self.hold(await self.store.branch(name, expected_revision=revision, scope=scope, **self.point()))

    async def fork(self, name, scope):
        new_id = self.random.choice("abcde")
        return self.hold(await self.store.fork(name, new_conversation_id=new_id, scope=scope, **self.point()))

    async def other(self, name, scope):
        match self.random.randrange(4):
            case 0:
                return await self.store.delete(name, scope=scope)
            case 1:
                titles = {key: self.random.choice([None, "T"]) for key in ("title", "expected_title")}
                return self.record(await self.store.update(name, metadata={"k": scope}, **titles))
            case 2:
                return [self.record(each) for each in await self.store.list_conversations(scope=scope, limit=2)]
        return self.entries([await self.store.read_entry(self.random.choice(self.entry_ids))])

    def point(self):
        return self.random.choice(
            [{"at": self.random.randrange(4)}, {"from_entry": self.random.choice(self.entry_ids)}]
        )

    def message(self):
        """Choose from so few messages that both they and their parts repeat."""
        pick = self.random
        moment, text = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=pick.randrange(2)), pick.choice("pq")
        if pick.random() < 0.5:
            parts = [UserPromptPart(text, timestamp=moment), ToolReturnPart("t", [text], "x", timestamp=moment)]
            parts = pick.choices([*parts, CompactionPart(text)], k=pick.randrange(3))
            return ModelRequest(parts, instructions=pick.choice([None, "i", "j"]))
        parts = pick.choices([TextPart(text), ToolCallPart("t", {}, "x")], k=pick.randrange(3))
        usage = RequestUsage(input_tokens=pick.randrange(2))
        return ModelResponse(parts, timestamp=moment, usage=usage, model_name=pick.choice([None, "gpt-4o"]))

    def hold(self, conversation):
        self.held += [conversation] if conversation else []
        return conversation and replace(deepcopy(conversation), revision=self.number(conversation.revision))

    def number(self, generated):
        return self.numbers.setdefault(generated, len(self.numbers))

    def entries(self, entries):
        return [(self.number(entry.id), self.number(entry.parent_id), entry.message) for entry in entries]

    def record(self, record):
        ids = {name: self.number(getattr(record, name)) for name in ("head_id", "forked_at", "revision")}
        return replace(record, branches=list(map(self.number, record.branches)), updated_at=None, **ids)


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_what_the_in_memory_store_gives(store, ours, seed):
    async def main():
        reference, player = Player(InMemoryConversationStore(), seed), Player(ours, seed)
        for _ in range(50):
            assert await player.step() == await reference.step()
        for record in await ours.list_conversations():
            history = (await ours.load(record.conversation_id)).messages
            context = store.session(record.conversation_id).context()
            assert [each.native["body"] for each in context] == [each["body"] for m in history for each in split(m)]

    run(main())

    assert all(verification.ok for verification in store.verify())


def test_the_last_whole_turns_load_without_surrogates_and_save_onto_the_whole(ours):
    conversation, _ = saved(ours, "a")
    call, result = ToolCallPart("t", {}, "x"), ToolReturnPart("t", "torn \ud83d", "x")
    prompt, answer = exchange("b")
    conversation.messages += [prompt, ModelResponse([call]), ModelRequest([result, UserPromptPart("a note")]), answer]
    run(ours.save(conversation))

    tail = run(ours.load("c", turns=1, clean_surrogates=True))

    assert (len(tail.messages), tail.messages[2].parts[0].content) == (4, "torn \ufffd")
    tail.messages += (more := exchange("c"))
    run(ours.save(tail))
    assert run(ours.load("c")).messages == conversation.messages + more
    with pytest.raises(EventSinkError, match="either limit or turns"):
        run(ours.load("c", limit=1, turns=1))


def test_a_save_tags_what_it_charges(store):
    saved(EventSinkConversationStore(store, tags={"tenant": "acme"}), "a")

    assert (store.costs(tags={"tenant": "acme"}).total.requests, store.session("c").meta.program) == (1, "pydantic-ai")


def test_changing_a_loaded_message_changes_nothing_that_is_stored(ours):
    run(ours.save(Conversation(messages=[ModelResponse([ToolCallPart("t", {"to": ["Ann"]})])], conversation_id="c")))

    run(ours.load("c")).messages[0].parts[0].args["to"].append("Bo")

    assert run(ours.load("c")).messages[0].parts[0].args == {"to": ["Ann"]}
