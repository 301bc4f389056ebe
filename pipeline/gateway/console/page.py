"""Serves the console's static files. They hold nothing of any tenant, so they need no key."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class Page:
    def __init__(self) -> None:
        files = (path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES)
        self._files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in files}

    async def serve(self, request: Request) -> Response:
        if (found := self._files.get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404)
        return Response(found[0], headers=_HEADERS, media_type=found[1])
