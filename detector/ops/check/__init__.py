"""Checking the kernels on the user's own device."""
