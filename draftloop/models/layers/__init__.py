"""Layers for the target and the drafters. Parameters are named as in Hugging Face checkpoints."""
