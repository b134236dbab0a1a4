"""Distillation, retraining, kind selection, evaluation and the gate."""
