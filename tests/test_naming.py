"""Each class name has one meaning, and whatever is public explains itself in a user's editor."""

import ast
import inspect
import re
from collections import Counter
from functools import cached_property
from importlib import import_module
from pathlib import Path

from surface import HANDED_OUT, MODULES

import eventsink

PACKAGE = Path(eventsink.__file__).parent


def test_no_two_classes_share_a_name():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))

    assert [name for name, count in names.items() if count > 1] == []


def function_of(member):
    match member:
        case property():
            return member.fget
        case cached_property():
            return member.func
        case classmethod() | staticmethod():
            return member.__func__
    return member if inspect.isfunction(member) else None


def documented(name, value):
    """Each public thing under a name: its label, its docstring, and the function whose arguments that must explain."""
    if inspect.isfunction(value):
        yield name, value.__doc__, value
    elif inspect.isclass(value):
        is_generated = (value.__doc__ or "").startswith(f"{value.__name__}(")  # by `dataclass`
        yield name, None if is_generated else value.__doc__, None
        for base in value.__mro__:
            for key, member in vars(base).items():
                function = function_of(member)
                if not function or not inspect.unwrap(function).__code__.co_filename.startswith(str(PACKAGE)):
                    continue
                if key == "__init__" and name not in HANDED_OUT and not issubclass(value, BaseException):
                    yield f"{name}()", f"{base.__doc__} {function.__doc__}", function
                elif not key.startswith("_"):
                    yield f"{name}.{key}", inspect.getdoc(getattr(value, key)), function


def test_everything_public_has_a_docstring_that_names_its_arguments():
    public = [(name, getattr(module, name)) for module in map(import_module, MODULES) for name in module.__all__]
    found = [each for name, value in public for each in documented(name, value)]

    def unexplained(doc, function):
        names = set(inspect.signature(function).parameters) - {"self", "cls"} if function else ()
        return sorted(name for name in names if not re.search(rf"\b{name}\b", doc))

    assert len(found) > 400
    assert [label for label, doc, _ in found if not doc] == []
    assert {label: names for label, doc, function in found if (names := unexplained(doc, function))} == {}
