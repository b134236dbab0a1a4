"""The demo. Its prompts are model-written requests to a Python coding assistant."""
