"""The pipelines' logic."""
