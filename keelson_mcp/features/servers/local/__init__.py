"""Starting a server on this machine: its process, its package and its sandbox."""
