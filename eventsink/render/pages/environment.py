"""This module fills templates to make pages that are one file, load nothing, and show users' text as text."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from eventsink.render.text import cost_label, dollars, duration, one_line, plural, printable

TEMPLATES = Path(__file__).with_name("templates")


def render_page(
    templates: Environment, name: str, *, styles: Sequence[str] = (), scripts: Sequence[str] = (), **values: object
) -> Iterator[str]:
    """Fill a template that extends `base.html`, and yield the page in pieces.

    `styles` and `scripts` name files beside the template, which are inlined. The page's policy allows only those, by
    hash. So `style` attributes do nothing: draw sizes with SVG attributes.
    """
    style, script = _joined(["base.css", *styles]), _joined(scripts)
    policy = (
        f"default-src 'none'; img-src data:; style-src {_allowing(style)}; script-src {_allowing(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    return templates.get_template(name).generate(values, policy=Markup(policy), style=style, script=script)


def new_environment(**filters: Callable[..., Any]) -> Environment:
    """Return an environment for one kind of page, with its own `filters` beside those that all pages have."""
    templates = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # folding constants costs more than it saves in a single rendering
    )
    templates.filters |= {each.__name__: each for each in (cost_label, dollars, duration, one_line, plural)}
    templates.filters |= {"thousands": "{:,}".format} | filters
    return templates


def _shown(value: object) -> object:
    """Turn control codes into visible escapes, since a page may also be printed in a terminal."""
    return printable(value) if type(value) is str and not value.isprintable() else value


def _joined(names: Iterable[str]) -> Markup:
    return Markup("".join((TEMPLATES / name).read_text("utf-8") for name in names))


def _allowing(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'" if source else "'none'"
