"""Finding text by its words and by its meaning: the embedding model, and the searches built on it."""
