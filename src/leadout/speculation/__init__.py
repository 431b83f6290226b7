"""Proposes draft tokens, and verifies them against the target's logits."""
