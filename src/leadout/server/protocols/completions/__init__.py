"""OpenAI's /v1/chat/completions and /v1/completions, whose replies are lists of choices."""
