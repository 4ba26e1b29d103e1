"""One route for each static file, so that no request's path ever reaches the file system."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_PAGES = {"index.html": "/", "docs.html": "/docs"}
# Not from `mimetypes`, which on some systems reports JavaScript as plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_STATIC = Path(__file__).parent / "static"
_FILES = {
    _PAGES.get(file.name, f"/playground/{file.relative_to(_STATIC).as_posix()}"): file
    for file in _STATIC.rglob("*")
    if file.suffix in _MEDIA_TYPES
}

PAGE_PATHS = frozenset(_FILES)


def page_routes() -> list[Route]:
    return [fixed_route(path, file.read_bytes(), _MEDIA_TYPES[file.suffix]) for path, file in _FILES.items()]


def fixed_route(path: str, body: bytes, media_type: str) -> Route:
    async def answer(_request: object) -> Response:
        return Response(body, headers=_HEADERS, media_type=media_type)

    return Route(path, answer)
