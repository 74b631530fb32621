"""Exports, and their check against the checkpoint."""
