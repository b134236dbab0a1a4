"""A vLLM plugin that drafts with copying, and swaps an EAGLE-3 or DFlash drafter in place."""
