"""One reader for each annotation format, and finding out which one a path needs."""
