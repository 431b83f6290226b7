"""Tells whether a drafter or a rule keeps the target's distribution."""
