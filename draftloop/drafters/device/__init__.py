"""Drafting with tensors of fixed shapes and no host read, so that it can be a CUDA graph."""
