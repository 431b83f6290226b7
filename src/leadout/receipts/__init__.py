"""Verifies results against the receipts that `engine/receipt.py` writes."""
