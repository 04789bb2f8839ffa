"""Registering the host in coding agents, and undoing that exactly."""
