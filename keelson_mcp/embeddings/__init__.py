"""The embedding model, and the full-text terms and ranking that memory and tool search share."""
