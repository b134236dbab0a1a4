"""Which drafts to ask for, and which of them to verify."""
