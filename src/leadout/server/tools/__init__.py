"""Tool calls in each model family's own form: in the prompt, in the answer and in a grammar."""
