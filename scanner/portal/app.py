"""The portal as one ASGI application, with its request limits and security headers."""

from urllib.parse import urlsplit

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from registry.vault import VaultError
from scanner.portal import api, pages
from scanner.portal.authentication import SignedOutError
from scanner.portal.state import Portal
from watermarking.errors import LoraGuardError, format_error

MAX_FORM_BYTES = 128 * 2**10
_UPLOAD_PATHS = ("/keys", "/api/v1/keys")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

log = structlog.get_logger()


def create_app(portal: Portal) -> ASGIApp:
    """Create the application, wrapped in its host check, body limits and security headers."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.portal = portal
    app.include_router(api.router)
    app.include_router(pages.router)
    for error_type in (HTTPException, LoraGuardError, ValidationError, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    app.add_exception_handler(SignedOutError, lambda *_: pages.redirect_to("/sign-in"))
    settings = portal.settings
    # Without this check, a web page could reach a portal on loopback by DNS rebinding.
    hosts = ["127.0.0.1", "localhost", urlsplit(settings.portal_url or "").hostname or "localhost"]
    checked_app = TrustedHostMiddleware(app, hosts, www_redirect=False)
    form_app = RequestBodyLimitMiddleware(checked_app, MAX_FORM_BYTES)
    upload_app = RequestBodyLimitMiddleware(checked_app, settings.upload_mib * 2**20)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        limited_app = upload_app if scope.get("path") in _UPLOAD_PATHS else form_app
        await limited_app(scope, receive, send_with_headers)

    return handle_request


def _handle_error(request: Request, error: Exception) -> Response:
    """Convert `error` to a response. FastAPI's default would quote the input, possibly a key."""
    if isinstance(error, HTTPException):
        response = _create_error_response(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        detail = error.errors()[0]
        return _create_error_response(request, 400, f"{detail['loc'][-1]}: {detail['msg']}")
    if isinstance(error, VaultError):
        log.error("vault failed", problem=format_error(error))
        return _create_error_response(
            request, 500, "keys cannot be decrypted: contact the operator"
        )
    return _create_error_response(request, 400, format_error(error))


def _create_error_response(request: Request, status_code: int, message: str) -> Response:
    if request.url.path.startswith("/api/"):
        return JSONResponse({"error": message}, status_code)
    return pages.render_portal_page(request, "error", status_code, message=message)
