"""The draft budget: how many draft tokens to ask for, and which of them to verify."""
