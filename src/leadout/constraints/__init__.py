"""JSON schemas, regular expressions and grammars, as masks on the logits."""
