import json

import pytest
from helpers import assistant, log_path, user

from eventsink.storage.reader import LogReader
from eventsink.transcript.reading import open_transcript


def flip_a_word(log):
    log.write_bytes(log.read_bytes().replace(b"Two", b"Owt"))


def lose_the_tail(log):
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))


def tear_a_write(log):
    log.write_bytes(log.read_bytes() + b'{"seq":')


def falsify_the_meta(log):
    meta = log.with_name("meta.json")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"message_count": 99}))


def lose_the_meta(log):
    log.with_name("meta.json").unlink()


@pytest.fixture
def session(store, emit):
    for message in (user("One"), assistant("Two"), user("Three")):
        emit("s", message)
    store.close()
    return store.internals.backend.session("s")


@pytest.mark.parametrize(
    ("harm", "is_sound"),
    [
        (flip_a_word, False),
        (lose_the_tail, False),
        (falsify_the_meta, False),
        (tear_a_write, True),
        (lose_the_meta, True),
    ],
)
def test_a_transcript_has_the_findings_of_verify(store, session, harm, is_sound):
    harm(log_path(store))

    with open_transcript(session) as transcript:
        assert [transcript.verification] == store.verify()
        assert (transcript.verification.ok, next(transcript.prompts())) == (is_sound, "One")


def test_a_sound_log_is_read_once(session, monkeypatch):
    passes, forward = [], LogReader.forward
    monkeypatch.setattr(LogReader, "forward", lambda *args: passes.append(1) or forward(*args))

    with open_transcript(session) as transcript:
        assert (transcript.verification.records, len(passes)) == (4, 1)
