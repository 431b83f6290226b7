"""The one decoding loop, and the planner that decides how much it guesses."""
