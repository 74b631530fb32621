"""Finding out which reader a path needs, or why none takes it."""
