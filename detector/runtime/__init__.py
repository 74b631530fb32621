"""What a program needs around the detector: devices, ranks, worker processes, messages and files."""
