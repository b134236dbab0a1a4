"""What a replica runs to generate text."""
