"""Keeps a child from changing the files in a writable folder that other programs run unconfined."""
