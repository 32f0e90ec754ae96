import asyncio
import importlib
from importlib.metadata import version
from pkgutil import resolve_name

import pytest

from eventsink.extras import UnsupportedVersionError


def remove(monkeypatch, name):
    owner, _, attribute = name.rpartition(".")
    monkeypatch.delattr(resolve_name(owner), attribute)


@pytest.mark.parametrize(
    ("adapter", "package", "name"),
    [
        ("openai_agents", "openai-agents", "agents.usage._response_usage_to_usage"),
        ("openai_agents", "openai-agents", "agents.RunState._find_nested_approval_state"),
        ("langgraph", "langgraph", "langgraph._internal._constants.CONFIG_KEY_RESUMING"),
    ],
)
def test_an_adapter_refuses_a_runtime_that_lacks_a_private_name(monkeypatch, adapter, package, name):
    module = importlib.import_module(f"eventsink.runtimes.{adapter}")
    remove(monkeypatch, name)

    with pytest.raises(UnsupportedVersionError, match=f"{package} {version(package)}, .*{name.rpartition('.')[2]}"):
        importlib.reload(module)


@pytest.mark.parametrize(
    ("adapter", "package", "name"),
    [
        ("openai_agents", "openai-agents", "agents.tool._get_function_tool_invoke_context"),
        ("pydantic_ai", "pydantic-ai-slim", "pydantic_ai._compaction_requests.CompactionRequests"),
    ],
)
def test_a_name_that_only_rerun_needs_stops_only_rerun(monkeypatch, adapter, package, name):
    module = importlib.import_module(f"eventsink.runtimes.{adapter}")
    remove(monkeypatch, name)
    importlib.reload(module)

    with pytest.raises(UnsupportedVersionError, match=f"{package} {version(package)}, .*{name.rpartition('.')[2]}"):
        asyncio.run(module.rerun(None, None))
