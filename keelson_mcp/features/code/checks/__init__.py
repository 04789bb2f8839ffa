"""Quality checks: the built-in ones, adapters to a project's own tools, and those of ribs."""
