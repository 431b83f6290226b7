"""Each protocol parses its body into a `Request`, and renders the `Delta`s of the answers."""
