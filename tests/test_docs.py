"""The manual's code runs, and its links and test names exist."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import promised_output

from eventsink.billing.price_file import PriceFile
from eventsink.cli import COMMANDS

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
SCRIPTS = {path.name for path in (PROJECT / "examples").glob("*.py")} - {"support_service.py"}  # that has its own test


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(*command):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_claude_code_history():
    path = Path.home() / ".claude" / "projects" / "-shop" / "chat.jsonl"
    path.parent.mkdir(parents=True)
    line = {"type": "user", "uuid": "u1", "parentUuid": None, "sessionId": "chat", "timestamp": "2026-01-05T10:00:00Z"}
    path.write_text(json.dumps(line | {"message": {"role": "user", "content": "hello"}}) + "\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|console)")], ids=lambda page: page.name
)
def test_a_pages_code_runs(page):
    if page.name in ("format.md", "trust.md"):  # these read a store that is already there
        run("eventsink", "--root", "runs", "demo")
    if page.name == "start-history.md":
        write_claude_code_history()
    code = "\n".join(blocks(page, "python"))
    output = run(sys.executable, "-c", code)
    run(
        "bash",
        "-eo",
        "pipefail",
        "-c",
        "\n".join(re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)),
    )

    assert set(re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)) <= set(output.splitlines())
    assert all(PriceFile.parse(text.encode(), page).models for text in blocks(page, "toml"))


@pytest.mark.parametrize("example", sorted(SCRIPTS))
def test_an_example_prints_what_it_says(example):
    path = PROJECT / "examples" / example

    assert run(sys.executable, path) == promised_output(path)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]

    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_name_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text())]

    assert links
    assert [(page.name, to) for page, path, to in links if to not in anchors(page.parent / (path or page.name))] == []


def test_each_guarantee_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in (PROJECT / "tests").rglob("*.py"))
    named = re.findall(r"`(test_\w+)`", (PROJECT / "docs" / "guarantees.md").read_text())

    assert named
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_every_command_is_in_the_manual():
    manual = (PROJECT / "docs" / "cli.md").read_text()

    assert [name for name in COMMANDS if f"| `{name}" not in manual] == []
