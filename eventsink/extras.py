"""This module checks for optional dependencies."""

import re
import shlex
import sys
from contextlib import suppress
from importlib.util import find_spec
from inspect import unwrap
from pkgutil import resolve_name

from eventsink.errors import EventSinkError


class MissingExtraError(EventSinkError, ImportError):
    """A feature needs a package that is not installed."""


class UnsupportedVersionError(EventSinkError, ImportError):
    """The installed version of a package lacks something that eventsink uses."""


def require(module: str, extra: str) -> None:
    """Raise an error that says how to install `extra`, unless `module` can be imported."""
    if find_spec(module) is None:
        raise MissingExtraError(f"This needs the {extra} extra. Run: {install_command(*_requirements(extra))}")


def install_command(*arguments: str) -> str:
    """Return the shell command that installs packages beside eventsink. An environment that uv made has no pip."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


def _requirements(extra: str) -> list[str]:
    """Return an extra's own packages. eventsink is in no registry, so an installer must not look for it there."""
    from importlib.metadata import PackageNotFoundError, requires  # slow to import

    found = []
    with suppress(PackageNotFoundError):  # a clone that is only on the path
        listed = (line.partition(";") for line in requires("eventsink") or ())
        found = [package.strip() for package, _, marker in listed if extra in re.findall(r"[\w-]+", marker)]
    return found or [f".[{extra}]"]


def require_names(package: str, *names: str) -> None:
    """Raise an error that names the installed version of `package`, unless it has all of `names`.

    A runtime may drop a private name in any release, so an adapter lists those that it uses when it is imported.

    Args:
        package: The name that pip knows, such as `openai-agents`.
        names: Each is `module:name` or `module:Class.name`. A class also has its fields, and what `__init__` sets.
            `module:function(name)` is a variable, attribute or text that the function's own code must have.
    """
    if missing := [name for name in names if not _exists(name)]:
        from importlib.metadata import version  # slow to import

        raise UnsupportedVersionError(
            f"eventsink cannot work with {package} {version(package)}, which lacks {', '.join(missing)}. "
            f"Upgrade eventsink, or install another version of {package}."
        )


def _exists(name: str) -> bool:
    if name.endswith(")"):
        return _is_in_code(*name[:-1].split("("))
    module, _, path = name.partition(":")
    owners, _, attribute = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{owners}")
    except (ImportError, AttributeError):
        return False
    return hasattr(owner, attribute) or any(attribute in _instance_names(cls) for cls in getattr(owner, "__mro__", ()))


def _is_in_code(path: str, name: str) -> bool:
    try:
        function = unwrap(resolve_name(path))
        code = function.__code__
    except (ImportError, AttributeError):
        return False
    is_patched = function.__module__.partition(".")[0] != path.partition(":")[0].partition(".")[0]
    return is_patched or name in (*code.co_varnames, *code.co_names, *code.co_consts)  # a patch hides the real code


def _instance_names(cls: type) -> set[str]:
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    return {*getattr(cls, "__annotations__", ()), *(code.co_names if code else ())}
