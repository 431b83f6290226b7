"""Estimates costs and acceptance rates, and from them how much to draft."""
