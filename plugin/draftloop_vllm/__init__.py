"""A vLLM plugin that swaps an EAGLE-3 or DFlash drafter in place."""
