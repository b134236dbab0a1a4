"""The training loop, its optimiser, and the Ray Train wiring."""
