"""From logits to a token: the sampling settings, and a model's own rules for its tokens."""
