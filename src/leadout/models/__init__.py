"""Models score tokens against a cache. A file per architecture, from shared blocks."""
