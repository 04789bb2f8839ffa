"""The operator's commands for servers."""
