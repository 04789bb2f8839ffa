"""The operator commands for the core, by subject."""
