"""The tools `mcp__code__*`: read, search, edit, shell, the symbol index, references and quality checks.

Path rules, the editor and the parsers need no host, and are in the library `keelson_mcp.code`.
"""
