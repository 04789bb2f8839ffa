"""Answers about a repository's symbols and imports, from a stored index that every question refreshes."""
