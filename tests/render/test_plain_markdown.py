"""The quick renderer gives the parser's HTML, or declines."""

import random

from eventsink.render.pages.markdown_parser import parsed_html
from eventsink.render.pages.plain_markdown import plain_html

COMMON = [
    "word",
    "word",
    "é",
    " ",
    " ",
    "\n",
    "\n\n",
    "\n- a",
    "\n\n- a",
    "\n1. a",
    "\n2. a",
    "\n## a",
    "`a`",
    " **b** ",
]
COMMON += ["\n```\n", "\n```py\nx\n```\n", "a_b", "\n\n ", "\n ", "."]
RARE = [
    *'*_`#-+=|<>&\\[]()~"!:\t\xa0',
    "**",
    "```",
    "  ",
    "    ",
    "&amp;",
    "<http://a>",
    "\n---",
    "\n|-|",
    "1",
    "\n-|-",
]


def texts(count):
    choose = random.Random(0)
    for _ in range(count):
        pieces = (choose.choice(RARE if choose.random() < 0.2 else COMMON) for _ in range(choose.randint(1, 9)))
        yield "".join(pieces).lstrip("\n")


def test_it_agrees_with_the_parser():
    count = 10_000
    rendered = {text: html for text in texts(count) if (html := plain_html(text))}

    assert len(rendered) > count / 20
    assert [text for text, html in rendered.items() if html != parsed_html(text)][:5] == []


def test_a_usual_reply_needs_no_parser():
    text = "## Done\n\nI read `a_b.py`.\n\n- **One**: x < y\n- Two\n\n```py\nx = 1\n```"

    assert plain_html(text) == parsed_html(text)
