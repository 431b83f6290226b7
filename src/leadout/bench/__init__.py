"""Measures what speculation gives. Private to the package; see docs/measuring.md."""
