"""Convolutions, linear layers and norms that are right in half precision."""
