"""Prove losslessness and the fast paths on this machine.

It needs only torch, numpy, safetensors and transformers, and no network.
"""
