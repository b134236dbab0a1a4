"""`bench`: measure several systems on the same prompts, batch by batch."""
