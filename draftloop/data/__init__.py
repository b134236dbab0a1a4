"""Prompts, traces and samples."""
