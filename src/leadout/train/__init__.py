"""Makes drafters from a user's own text."""
