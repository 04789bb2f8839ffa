"""The record of every call, as a chain of keyed hashes."""
