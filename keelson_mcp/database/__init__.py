"""`host.db`: opening it, its schema, and the room that it needs."""
