"""Conversations: reading them, rendering them for a model, and parsing its tool calls."""
