"""A labelled set: reading it, checking it, and its classes and splits."""
