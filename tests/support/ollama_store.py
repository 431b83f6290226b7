"""Writes blobs and manifests as ollama stores them."""

import hashlib
import json


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def blob(self, data):
        digest = hashlib.sha256(data).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def tag(self, place, document):
        (self.root / place).parent.mkdir(parents=True, exist_ok=True)
        (self.root / place).write_text(json.dumps(document))


def manifest(digest):
    return {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]}
