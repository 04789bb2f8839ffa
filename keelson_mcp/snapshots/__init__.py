"""Snapshots: the latest frame under each key, for whoever reads or watches it."""
