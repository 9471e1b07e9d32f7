"""The application that serves `DIRECTORY/account/repo/` as Hub repos, and its download routes."""

import hmac
import re
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from scanner.demo.hub import api
from scanner.demo.hub.api import AccessibleRepo, RequestedCommit, create_missing_entry_error
from scanner.demo.hub.faults import FaultConfig, FaultInjectionMiddleware
from scanner.demo.hub.rate_limits import Quotas
from scanner.demo.hub.repos import Histories, RepoFile
from scanner.http_server import HOST
from watermarking.errors import OptionError

_METHODS = ["GET", "HEAD"]
_REVISION = re.compile(r"(/[^/]+/[^/]+/resolve|/api/models/[^/]+/[^/]+/tree)/[^/]+")

router = APIRouter()


def create_app(
    root: Path, quotas: Quotas | None = None, faults: FaultConfig | None = None
) -> FastAPI:
    """Create the local Hub for the directory `root`."""
    if not root.is_dir():
        raise OptionError(f"{root} is not a directory")
    app = FastAPI(openapi_url=None)
    app.state.root = root.resolve()
    app.state.listing = None
    app.state.histories = Histories()
    app.state.cdn = Cdn()
    app.include_router(api.router)
    app.include_router(router)
    app.add_middleware(_EncodedRevisionMiddleware)
    if faults:
        app.add_middleware(FaultInjectionMiddleware, faults=faults)
    if quotas:
        app.middleware("http")(quotas.limit_request)
    # A web page could otherwise read `root` through DNS rebinding.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])

    @app.exception_handler(HTTPException)
    def render_error(request: Request, error: HTTPException) -> Response:
        if request.url.path.startswith("/api/models"):
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        return Response(error.detail, error.status_code, error.headers, "text/plain")

    return app


@dataclass
class _EncodedRevisionMiddleware:
    """Keeps a revision such as refs%2Fpr%2F1 as one path segment, which routing would split."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (match := _REVISION.match(scope["raw_path"].decode())):
            scope = {**scope, "path": match[0] + unquote(match.string[match.end() :])}
        await self.app(scope, receive, send)


@dataclass
class Cdn:
    """Another origin, whose URLs are signed, expire, and may bind a range."""

    url_lifetime_seconds: float = 3600
    signing_key: bytes = field(default_factory=secrets.token_bytes)
    files: dict[str, RepoFile] = field(default_factory=dict)
    """The files that a URL was signed for, by SHA-256."""

    def create_url(self, request: Request, file_path: str, file: RepoFile) -> str:
        """Sign a URL for `file`, valid only for the Range header of `request` if it has one.

        The URL has loopback's other host name, which makes it another origin on the same port.
        """
        self.files[file.sha256] = file
        host = "localhost" if request.url.hostname == HOST else HOST
        expires_at = str(time.time() + self.url_lifetime_seconds)
        byte_range = request.headers.get("Range", "")
        signature = self.compute_signature(host, file.sha256, expires_at, byte_range)
        query = {"oid": file.sha256, "expires": expires_at, "range": byte_range}
        origin = str(request.base_url.replace(hostname=host))
        return f"{origin}api/cdn/{quote(file_path)}?{urlencode(query | {'signature': signature})}"

    def compute_signature(self, *fields: str | None) -> str:
        return hmac.new(self.signing_key, repr(fields).encode(), "sha256").hexdigest()


@router.api_route("/api/cdn/{file_path:path}", methods=_METHODS)
def get_lfs_file(request: Request) -> FileResponse:
    """Serve a file by its signed URL alone, regardless of the current state of its repo."""
    cdn = request.app.state.cdn
    query = request.query_params
    oid, expires_at, byte_range = (query.get(name, "") for name in ("oid", "expires", "range"))
    expected = cdn.compute_signature(request.url.hostname, oid, expires_at, byte_range)
    if not hmac.compare_digest(query.get("signature", "").encode(), expected.encode()):
        raise HTTPException(403, "Auth failed: invalid signature")
    if time.time() >= float(expires_at):
        raise HTTPException(403, "Auth failed: request has expired")
    if byte_range and request.headers.get("Range") != byte_range:
        raise HTTPException(403, "Auth failed: invalid range")
    file = cdn.files[oid]
    if not file.is_available:
        raise HTTPException(404, "Not found")
    # As on the Hub, this ETag is not the SHA-256 of the content.
    headers = {"ETag": f'"{cdn.compute_signature(oid)}"'}
    return FileResponse(file.content_path, headers=headers, media_type="application/octet-stream")


@router.api_route(
    "/api/resolve-cache/models/{account}/{name}/{revision}/{path:path}", methods=_METHODS
)
def get_git_file(repo: AccessibleRepo, commit: RequestedCommit, path: str) -> FileResponse:
    file = commit.files.get(path)
    if file is None or file.is_lfs:
        raise create_missing_entry_error(commit)
    headers = {"ETag": f'"{file.blob_id}"', "X-Repo-Commit": commit.id}
    return FileResponse(file.content_path, headers=headers, media_type="application/octet-stream")


@router.api_route("/{account}/{name}/resolve/{revision}/{path:path}", methods=_METHODS)
def resolve_file(
    request: Request, repo: AccessibleRepo, commit: RequestedCommit, path: str
) -> RedirectResponse:
    if (file := commit.files.get(path)) is None:
        raise create_missing_entry_error(commit)
    file_path = f"{repo.id}/{commit.id}/{path}"
    headers = {"X-Repo-Commit": commit.id, "Accept-Ranges": "bytes"}
    if file.is_lfs:
        headers |= {"X-Linked-Etag": f'"{file.sha256}"', "X-Linked-Size": str(file.size)}
        signed_url = request.app.state.cdn.create_url(request, file_path, file)
        return RedirectResponse(signed_url, 302, headers)
    headers["X-Linked-Etag"] = f'"{file.blob_id}"'
    return RedirectResponse(f"/api/resolve-cache/models/{quote(file_path)}", 307, headers)
