"""Secrets, and the HTTP token."""
