"""The MCP server that every transport puts in front of a client."""
