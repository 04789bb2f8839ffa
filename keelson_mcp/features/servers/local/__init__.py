"""Servers that run on this machine: their processes, packages and grants."""
