from pathlib import PurePath

from keelson_mcp.code.files.workspace import GUARDED
from keelson_mcp.features.agents.formats.known_agents import PROJECT_FILES


def test_the_editor_guards_every_file_that_a_client_starts_servers_from():
    files = [PurePath(name) for names in PROJECT_FILES.values() for name in names]
    assert [file for file in files if not any(map(file.is_relative_to, GUARDED))] == []
