"""Drafters propose the next tokens. A wrong draft costs time, never correctness."""
