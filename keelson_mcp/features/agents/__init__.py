"""Coding agents' own configs: importing their servers, and registering the host in them."""
