"""Relaxed acceptance: rules that keep drafts which the target would not have written."""
