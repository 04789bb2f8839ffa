"""The tools `mcp__code__*`: read, search, edit, shell, the symbol index and quality checks."""
