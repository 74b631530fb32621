"""Every key once, with its type, bounds and meaning, and how a config is put together."""
