"""Finds servers in an MCP registry, and turns their `server.json` into config entries."""
