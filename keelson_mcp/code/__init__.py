"""Editing and parsing source files. It needs no host; `features.code` offers it as tools."""
