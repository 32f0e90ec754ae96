"""`released-examples/` holds the examples of commit 4469e5f. Never change them: every release must run them."""

import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from helpers import promised_output

EXAMPLES = sorted((Path(__file__).parent / "released-examples").glob("*.py"))


def test_the_copies_are_unchanged():
    digest = sha256(b"".join(path.name.encode() + path.read_bytes() for path in EXAMPLES))

    assert digest.hexdigest() == "68189fce5b17898889a8a19ac1baafa7f72ecd7b463abdcb245845a6f1bddb69"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_released_example_still_prints_what_it_says(example):
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)

    assert (done.returncode, done.stderr, done.stdout) == (0, "", promised_output(example))
