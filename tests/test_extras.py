import re
import shlex
import sys
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pkgutil import resolve_name

import pytest

from eventsink.extras import MissingExtraError, UnsupportedVersionError, require, require_names


@dataclass
class Fields:
    _items: list = field(default_factory=list)


class Runtime(Fields):
    def __init__(self):
        self._state = None

    def _step(self): ...


def test_methods_fields_and_attributes_of_instances_count_as_present():
    names = [f"{__name__}:Runtime.{name}" for name in ("_step", "_items", "_state")]
    assert require_names("pytest", "pytest:fixture", *names) is None


@pytest.mark.parametrize("name", ["pytest._gone:name", "pytest:_gone", "pytest:Gone.name", "pytest:Item._gone"])
def test_a_missing_name_is_reported_with_the_installed_version(name):
    with pytest.raises(UnsupportedVersionError, match=f"pytest {version('pytest')}, which lacks {name}. Upgrade"):
        require_names("pytest", "pytest:fixture", name)


@pytest.mark.parametrize(
    ("adapter", "package", "function"),
    [
        ("langgraph", "langgraph", "langgraph.pregel:Pregel.stream"),
        ("langgraph", "langgraph", "langgraph.pregel:Pregel.astream"),
        ("langgraph", "langgraph", "langgraph.pregel._loop:SyncPregelLoop.__enter__"),
        ("langgraph", "langgraph", "langgraph.pregel._loop:AsyncPregelLoop.__aenter__"),
        ("langgraph", "langchain-core", "langchain_core.callbacks.manager:_ahandle_event_for_handler"),
        (
            "claude_agent_sdk",
            "claude-agent-sdk",
            "claude_agent_sdk._internal.transport.subprocess_cli:SubprocessCLITransport._find_bundled_cli",
        ),
    ],
)
def test_an_adapter_refuses_a_runtime_whose_code_has_moved(monkeypatch, adapter, package, function):
    import_module(name := f"eventsink.runtimes.{adapter}")
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(resolve_name(function), "__code__", (lambda: None).__code__)
    with pytest.raises(
        UnsupportedVersionError, match=re.escape(f"{package} {version(package)}, which lacks {function}")
    ):
        import_module(name)


def test_a_function_that_another_package_has_patched_is_not_taken_for_changed(monkeypatch):
    monkeypatch.setattr(pytest, "approx", lambda *arguments: None)
    assert require_names("pytest", "pytest:approx(expected)") is None


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_missing_extra_is_installed_by_its_own_packages_with_the_installer_at_hand(tmp_path, monkeypatch, has_pip):
    listed = ["rich>=13", "a[b]>=1; extra == 'sql'", 'c; extra == "sql"', "d; extra == 'sql-tools'"]
    (installed := tmp_path / "eventsink-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: eventsink\n" + "".join(f"Requires-Dist: {each}\n" for each in listed))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr("eventsink.extras.find_spec", lambda name: has_pip if name == "pip" else None)
    with pytest.raises(MissingExtraError) as raised:
        require("a", "sql")

    with_pip, with_uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    assert shlex.split(str(raised.value).partition("Run: ")[2]) == [*(with_pip if has_pip else with_uv), "a[b]>=1", "c"]
