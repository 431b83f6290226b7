"""Refuses requests without the API key, and cross-site requests from browsers."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.server.refusals import Refusal
from leadout.server.settings import Access

KEYLESS_PATHS = ("/", "/health")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._names = {name.lower() for name in ("localhost", access.host, *access.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers, key = Headers(scope=scope), self._access.api_key
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A site can point its own name at this machine (DNS rebinding), but it cannot send a key.
        if key is None and host and not self._is_ours(host):
            return Refusal(
                f"this server does not answer to {host[:80]!r}; call it by its address, "
                "or start it with --allow-host or --api-key",
                status=403,
            )
        own = f"http://{host}", f"https://{host}"
        if origin is not None and origin not in (*own, *self._access.allow_origin):
            return Refusal(
                f"pages from {origin[:80]!r} may not call this server; "
                "start it with --allow-origin",
                status=403,
            )
        if key is None or scope["path"] in KEYLESS_PATHS:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if any(hmac.compare_digest(_digest(each.strip()), _digest(key)) for each in given):
            return None
        return Refusal(
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' "
            "or 'x-api-key: KEY'",
            status=401,
            code="invalid_api_key",
        )

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in self._names:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _digest(key: str) -> bytes:
    """Digests all have one length, so the time of comparing them does not reveal the key's."""
    return hashlib.sha256(key.encode()).digest()
