"""The compilers and launchers of the kernels."""
