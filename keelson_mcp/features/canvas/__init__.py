"""HTML pages that a workflow publishes to the viewer."""
