"""Images in: reading pictures, and running the processor and encoder of transformers."""
