"""The page at `/`."""

from importlib.resources import files

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from leadout.server.page import markdown
from leadout.text.markdown import asset, policy_hash


def add_page(app: FastAPI) -> None:
    app.get("/")(_page)
    app.post(markdown.PATH)(markdown.render)


def _page() -> HTMLResponse:
    """Its Content Security Policy allows only its own script and style, and only this server."""
    style = _read("page.css") + asset("answer.css")
    script = asset("copy.js") + "".join(map(_read, ("api.js", "answer.js", "chat.js")))
    # They are inlined, since `/` is the only file that is served without the API key.
    html = _read("page.html").replace("</style>", f"{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        "default-src 'none'",
        f"script-src {policy_hash(script)}",
        f"style-src {policy_hash(style)}",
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
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
