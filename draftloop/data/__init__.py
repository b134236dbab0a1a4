"""Prompt files, traces, captured traffic and training samples."""
