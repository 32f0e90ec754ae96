"""Optional dependencies."""

import sys
from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(f"This needs the {extra} extra. Run: {sys.executable} -m pip install 'eventsink[{extra}]'")
