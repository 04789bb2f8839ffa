"""Models, and the turns that the host runs on them."""
