"""Workflows: YAML graphs of tools, shells and models, run durably and confined."""
