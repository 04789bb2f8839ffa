"""Runs one attempt at each kind of node. The engine decides when a node runs, and how often."""
