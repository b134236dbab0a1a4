"""Scheduling, verification and sampling. Nothing here or below imports Ray or MLflow."""
