"""`bench`: contestants take turns on the same prompts."""
