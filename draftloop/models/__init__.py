"""The target: decoder blocks, loading, and KV pages."""
