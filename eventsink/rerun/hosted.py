"""This module finds the tools in a request that its provider would run, out of a rerun's reach."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

# The agent itself runs the tools whose types begin so. The provider runs any other.
_RUN_BY_THE_AGENT = ("function", "custom", "computer", "local_shell", "apply_patch", "bash", "text_editor", "memory")
_DECLARATIONS = {"function_declarations", "functionDeclarations", "toolSpec", "cachePoint"}


def hosted_tools(parameters: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the hosted tools in a request's parameters, whose tools are dicts in any provider's form."""
    if parameters.get("mcp_servers"):
        yield "mcp_servers"
    for name in ("web_search_options", "prompt"):  # empty options still search; a stored prompt may have tools
        if isinstance(parameters.get(name), Mapping):
            yield name
    for tool in parameters.get("tools") or ():
        if not isinstance(tool, Mapping):
            continue
        if "type" not in tool:  # Gemini's and Bedrock's tools are named by their keys
            yield from () if "name" in tool else sorted({key for key in tool if tool[key] is not None} - _DECLARATIONS)
        elif not str(tool["type"] or "function").startswith(_RUN_BY_THE_AGENT):
            yield tool.get("name") or tool["type"]
    if isinstance(extra := parameters.get("extra_body"), Mapping):
        yield from hosted_tools(extra)
