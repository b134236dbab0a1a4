"""Prompts, traces and lessons."""
