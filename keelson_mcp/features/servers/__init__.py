"""The MCP servers whose tools the host relays."""
