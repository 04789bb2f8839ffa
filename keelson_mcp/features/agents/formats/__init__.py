"""Where each coding agent keeps its config, and how to read and edit it."""
