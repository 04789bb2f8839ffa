"""The public types and protocols that every layer shares. It imports no other package of keelson-mcp."""
