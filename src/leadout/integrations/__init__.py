"""The drop-in for transformers' `generate`, and Ray."""
