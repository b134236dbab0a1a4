"""Request logs: from a record in any common layout to the tokens that the target read and wrote."""
