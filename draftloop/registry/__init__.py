"""Drafter checkpoints, and their versions and aliases in MLflow."""
