"""The demo. Its prompts are model-written: first for a coding assistant, then for a help desk."""
