"""Images of any depth and any number of bands, from a file's samples to the bytes that a model takes."""
