"""What models and tools have cost."""
