"""Pure functions: logits to distributions, noise, and the rules that accept drafts."""
