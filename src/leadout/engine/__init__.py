"""The decoding step, and the scheduler and prefix cache that feed it."""
