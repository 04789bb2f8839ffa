"""The short names that workflow files use for the file and shell tools."""

FILE_AND_SHELL_TOOLS = {
    "Read": "mcp__code__read",
    "Glob": "mcp__code__glob",
    "Grep": "mcp__code__grep",
    "Write": "mcp__code__edit",
    "Edit": "mcp__code__edit",
    "Bash": "mcp__code__shell",
}
UNDO_TOOL, RENAME_TOOL = "mcp__code__undo", "mcp__code__rename"
"""They go with `Edit`, but have no short names."""
