"""The page at `/`."""

import base64
import hashlib
from importlib.resources import files

from fastapi.responses import HTMLResponse


def page() -> HTMLResponse:
    """Its policy lets only its own script and style run, and reach only this server."""
    style, script = _read("page.css"), _read("page.js")
    # They are inlined, since `/` is the only file that is served without the API key.
    html = _read("page.html").replace("</style>", f"{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        "default-src 'none'",
        f"script-src {_hash_of(script)}",
        f"style-src {_hash_of(style)}",
        "connect-src 'self'",
        "img-src data:",  # the empty icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # no string can be assigned as markup
    )
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
    return HTMLResponse(html, headers=headers)


def _read(name: str) -> str:
    return files("leadout.server").joinpath(name).read_text(encoding="utf-8")


def _hash_of(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
