"""The operator's conversations with a model."""
