"""Lists every public name, signature and flag. Run it to rewrite `surface.txt` after an addition."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

from eventsink.cli import COMMANDS, app

PINNED = Path(__file__).with_suffix(".txt")
RUNTIMES = (
    "claude_agent_sdk",
    "google_adk",
    "langgraph",
    "loop",
    "openai_agents",
    "opentelemetry",
    "pydantic_ai",
    "strands",
)
MODULES = [
    "eventsink",
    "eventsink.importers",
    "eventsink.relay",
    "eventsink.testing",
    *(f"eventsink.runtimes.{name}" for name in RUNTIMES),
]
HANDED_OUT = {
    "Exchange",
    "RecordedCall",
    "RecordedRequest",
    "RerunResult",
    "ResumedWriter",
    "RunningRequest",
    "RunningTool",
    "SearchHit",
    "SessionBuilder",
    "SearchResults",
    "SessionList",
    "SessionReader",
    "SessionWriter",
    "Step",
}


def signature(function):
    """Names, kinds and plain defaults. Annotations are left out: they read differently on each Python."""

    def plain(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    is_async |= str(inspect.signature(function).return_annotation).startswith("AsyncGenerator")
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...") + " async" * is_async


def assigned(cls):
    nodes = (node for node in ast.walk(ast.parse(inspect.getsource(cls))) if isinstance(node, ast.Attribute))
    return [node.attr for node in nodes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("eventsink")]
    names = {name for base in ours for name in [*vars(base), *vars(base).get("__annotations__", ()), *assigned(base)]}
    if issubclass(cls, BaseModel):
        names -= {"model_config", "model_post_init"}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        yield f".{name}{signature(member) if inspect.isroutine(member) and callable(member) else ''}"


def describe(value):
    if inspect.isfunction(value):
        yield signature(value)
    elif not inspect.isclass(value):
        yield ""
    else:
        if issubclass(value, BaseException):
            yield f" < {', '.join(base.__name__ for base in value.__mro__[1:-2])}"
        else:
            is_ours = (
                getattr(value.__init__, "__module__", "").startswith("eventsink") and value.__name__ not in HANDED_OUT
            )
            yield signature(value.__init__) if is_ours and not issubclass(value, BaseModel) else ""
        yield from members(value)


def flags():
    for name, command in [("", None), *COMMANDS.items()]:
        alone = typer.Typer(add_completion=False)
        if command:
            alone.command(name)(command.load())
        for parameter in typer.main.get_command(alone if command else app).params:
            is_option = parameter.opts[0].startswith("-")
            spelling = " ".join(parameter.opts) if is_option else parameter.name.upper()
            default = "" if parameter.default in (None, False) else f" = {parameter.default}"
            yield " ".join(f"$ eventsink {name} {spelling}{default}{' (required)' * parameter.required}".split())


def surface():
    modules = map(import_module, MODULES)
    names = [(f"{each.__name__}.{name}", getattr(each, name)) for each in modules for name in sorted(each.__all__)]
    return [*(name + line for name, value in names for line in describe(value)), *flags()]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
