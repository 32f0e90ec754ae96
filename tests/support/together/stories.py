"""A story is a few operations that belong together. Several stories run at once, on the same few sessions.

Each takes the world and a source of chance of its own, so a seed fixes what they try, though not how they interleave.
"""

import re
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from random import Random

from ledger_api import Reply

from eventsink import DamagedLogError
from together.history import CENTRE, EVERYWHERE, HOST, MARKER, PERSON, marker
from together.world import KILL, tenant_of

PROGRAMS = {
    "loop": "anthropic",
    "openai-agents": "openai-responses",
    "pydantic-ai": "openai",
    "langgraph": "openai",
}
ADDRESS = "ann@example.com"
NOTES = ["notes", ADDRESS, "telegram:42"]
SESSIONS = [*PROGRAMS, *NOTES]  # each adapter's session has its name


def emits(world, chance):
    session = chance.choice(NOTES)
    world.at_once(*(partial(_emit, world, _fork(chance), session) for _ in range(2)))
    _emit(world, chance, session)


def backlog(world, chance):
    """A lenient sink cannot have its session, which may then be deleted before the backlog is stored."""
    session = chance.choice(NOTES)
    _emit(world, chance, session)
    with suppress(DamagedLogError), ExitStack() as held:
        held.enter_context(world.holding(session))

        def meanwhile():
            held.close()
            if chance.random() < 0.7:
                _delete(world, chance, session)

        _emit(world, chance, session, lenient=True, at={"emitted": meanwhile})


def conversation(world, chance, program=None):
    program = program or chance.choice([*PROGRAMS])
    with world.queues[program]:
        for _ in range(2):
            replies = partial(_replies, calls_tool=chance.random() < 0.6, drops=chance.random() < 0.1)
            _run(world, chance, "turn", program, replies, stream=chance.random() < 0.5)


def approval(world, chance, program=None):
    """Two workers load one pause. They resume it at once, or one after the other has ended. A third comes late."""
    program, both_ready = program or chance.choice([*PROGRAMS]), threading.Barrier(2)

    def approve(chance, when_ready=lambda: None):
        _run(world, chance, "approve", program, _replies, at={"prepared": when_ready})
        both_ready.abort()

    def wait():
        with suppress(threading.BrokenBarrierError):
            both_ready.wait(60)

    with world.queues[program]:
        _run(world, chance, "turn", program, partial(_replies, calls_tool=True), needs_approval=True, risk=0.1)
        if chance.random() < 0.6:
            world.at_once(*(partial(approve, _fork(chance), wait) for _ in range(2)))
        else:
            approve(_fork(chance), partial(approve, _fork(chance)))
        approve(chance)


def deletion(world, chance):
    session = chance.choice(SESSIONS)
    world.run("read", place=HOST, fatal_change=_fatal_change(chance, 6))
    _delete(world, chance, session)


def deletion_by_tag(world, chance):
    tenant = tenant_of(chance.choice(SESSIONS))
    tagged = {name for each in world.history.writes() for name in each.sessions} | {*SESSIONS}
    with world.queues["archives"]:
        _delete(
            world,
            chance,
            *sorted(name for name in tagged if tenant_of(name) == tenant),
            tags={"tenant": tenant},
            ever_tagged=chance.random() < 0.5,
        )


def deletion_at_the_centre(world, chance):
    world.run("read", place=CENTRE)
    _delete(world, chance, chance.choice(SESSIONS), place=CENTRE)


def erasure(world, chance):
    _delete(world, chance, chance.choice(SESSIONS), place=EVERYWHERE)


def retention(world, chance):
    """Three sessions are old, and one of them is written again while they are being deleted."""
    with world.queues["archives"]:
        archives = [f"archive-{chance.getrandbits(24):06x}" for _ in range(3)]
        for session in archives:
            _emit(world, chance, session, is_old=True, lenient=False, fatal_change=None)
        old = sorted({each.sessions[0] for each in world.history.writes() if each.options.get("is_old")})
        world.at_once(
            partial(_delete, world, _fork(chance), *old, older_than=timedelta(days=30)),
            partial(_emit, world, _fork(chance), chance.choice(archives), lenient=False),
        )


def damage(world, chance):
    """A byte of a prompt or a note decays. The session is used and copied in that state, and then repaired."""
    session = chance.choice(SESSIONS)
    with world.queues["damage"]:
        with suppress(DamagedLogError, FileNotFoundError), world.holding(session) as log, log.open("r+b") as file:
            if lines := list(re.finditer(rb'(?m)^\{"seq":\d+,"type":"message".*?"role":"(u)ser".*\n', file.read())):
                line = chance.choice(lines)
                world.history.damaged_texts |= {found[0].decode() for found in MARKER.finditer(line[0])}
                file.seek(line.start(1))
                file.write(b"U")
        if session in NOTES:
            _emit(world, chance, session)
        chance.choice([backup, relay, deletion])(world, chance)
        world.run("repair", session, fatal_change=_fatal_change(chance, 12))
        world.run("repair", session)


def backup(world, chance):
    with world.queues["backup"]:
        for _ in range(2):
            world.run("backup", fatal_change=_fatal_change(chance, 40, risk=0.4))


def relay(world, chance):
    def ship(chance):
        with world.queues["ship"]:
            world.run("ship", from_seq=chance.choice([None, None, 1]), fatal_change=_fatal_change(chance, 8))

    def collect(chance):
        with world.queues["collect"]:
            world.run("collect", fatal_change=_fatal_change(chance, 40))

    world.at_once(partial(ship, _fork(chance)), partial(collect, _fork(chance)))
    collect(chance)


def settle(world):
    """Copy everything while nothing else happens. That must meet no trouble."""
    for name in ("backup", "ship", "collect", "purge"):
        operation = world.run(name)
        assert (operation.outcome, operation.result) == ("done", []), operation


def forget_the_address(world):
    """Delete the session whose id is personal, and hide that id on the host and in the backup."""
    world.run("delete", ADDRESS, place=HOST, keep_usage=False, drop_tags=None, hide_id=True)
    world.run("backup")
    world.history.hidden_ids.add(ADDRESS)


def rounds(world, chance, count):
    """Yield lists of stories to run at once. Each kind comes up once before any comes up again."""
    runs = [partial(story, program=program) for story in (conversation, approval) for program in PROGRAMS]
    upkeep = [emits, emits, backlog, deletion, deletion_by_tag, deletion_at_the_centre, retention, damage]
    upkeep += [backup, relay, erasure] * 2
    deck = []
    for _ in range(count):
        if len(deck) < 5:
            deck += chance.sample(runs + upkeep, len(runs + upkeep))
        yield [partial(deck.pop(0), world, _fork(chance)) for _ in range(5)]


def _fork(chance):
    return Random(chance.getrandbits(64))


def _fatal_change(chance, most, risk=0.25):
    return chance.randint(1, most) if chance.random() < risk else None


def _emit(world, chance, session, **given):
    options = {
        "tokens": chance.randint(1, 999),
        "lenient": chance.random() < 0.5,
        "synced": chance.random() < 0.3,
        "fatal_change": _fatal_change(chance, 10, risk=0.15),
    } | given
    operation = world.run("emit", session, **options)
    operation.texts.add(marker(operation.number, "note"))
    operation.ledger.append((0, 0, options["tokens"]))


def _replies(number, calls_tool=False, drops=False):
    answer = Reply(opening=(f"{marker(number, 'answer')} ",), breaks="drop" if drops else None)
    return [Reply(calls=({"phone": marker(number, "phone")},)), answer] if calls_tool else [answer]


def _run(world, chance, name, program, replies, *, at=None, risk=0.4, **options):
    """Run an adapter. It may be killed, or its session deleted, during a request, in its tool or at a write."""
    at, fatal_change = dict(at or {}), None
    if chance.random() < risk:
        point, mishap = chance.choice(["request", "tool"]), chance.choice(["kill", "delete", "delete", "write"])
        if mishap == "write":
            fatal_change = chance.randint(1, 20)
        else:
            at[point] = KILL if mishap == "kill" else partial(_delete, world, _fork(chance), program)
    options |= {"program": program, "api": PROGRAMS[program], "lenient": chance.random() < 0.3}
    operation = world.run(name, program, at=at, fatal_change=fatal_change, replies=replies, **options)
    if name == "turn":
        operation.texts.add(marker(operation.number, "prompt"))


def _delete(world, chance, *sessions, place=HOST, **filters):
    """Delete sessions or their text. If that is killed, it is usually tried again."""
    keep_usage, drop_tags = chance.choice([(False, None), (True, None), (True, PERSON)])
    options = {"place": place, "keep_usage": keep_usage, "drop_tags": drop_tags, **filters}
    options |= {"hide_id": chance.random() < 0.4} if place == HOST and not keep_usage else {}
    fatal_change, tries_again = _fatal_change(chance, 20), chance.random() < 0.6
    if world.run("delete", *sessions, fatal_change=fatal_change, **options).outcome == "killed" and tries_again:
        world.run("delete", *sessions, **options)
