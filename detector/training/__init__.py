"""Training: `run` sets a run up, `loop` drives it, and `step` is one optimiser step."""
