"""The experiments of the two speculative decoding papers. See docs/papers.md."""
