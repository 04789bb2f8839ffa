"""How workflows are reached: by agents' tools, as tools themselves, by the CLI, the viewer and ribs."""
