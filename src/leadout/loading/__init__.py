"""Finds a model, its drafters and its backend."""
