"""Installed ribs: each built into a venv of its own, and run confined in a process of its own."""
