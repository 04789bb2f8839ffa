"""The command line, a thin client of the host. Each command is in the module of the same name."""
