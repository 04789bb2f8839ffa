"""Masking secrets in results, logs and records."""
