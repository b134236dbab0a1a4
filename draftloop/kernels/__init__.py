"""Tuned code for the decoder's operations, beside their plain PyTorch reference."""
