"""Finds what a command needs in order to run: its interpreter, packages, source files and tools."""
