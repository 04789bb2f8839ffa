"""The command line: a thin client of the host, with one module for each area."""
