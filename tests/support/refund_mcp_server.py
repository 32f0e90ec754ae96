"""This MCP server speaks over stdio, and adds a line for each refund to the file that its argument names."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("refunds", log_level="CRITICAL")


@server.tool(structured_output=False)
def pay(phone: str) -> str:
    """Pay a refund."""
    with Path(sys.argv[1]).open("a") as refunds:
        print(phone, file=refunds)
    if phone == "unknown":
        raise ValueError("no such customer")
    return f"paid {phone}"


if __name__ == "__main__":
    server.run()
