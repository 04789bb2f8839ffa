"""The transactional editor. It needs no host: see "As a library" in the manual's page on code tools."""

from keelson_mcp.code.edit import Edit
from keelson_mcp.code.editor.transactions import Edited, Editor
from keelson_mcp.code.files.workspace import Workspace

__all__ = ["Edit", "Edited", "Editor", "Workspace"]
