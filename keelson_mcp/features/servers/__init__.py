"""The MCP servers that stand behind the host."""
