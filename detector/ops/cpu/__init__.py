"""What makes a step fast on a CPU, and half precision usable there."""
