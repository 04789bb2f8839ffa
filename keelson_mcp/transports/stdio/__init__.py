"""`keelson-mcp stdio`. It uses only the standard library, so that it starts at once."""
