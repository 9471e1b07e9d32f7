"""Authentication and CSRF checks, as FastAPI dependencies.

Pages accept only the session cookie. The API accepts only a token, so it needs no CSRF check.
"""

import hmac
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Query, Request, Response
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from registry.accounts import SESSION_LIFETIME
from registry.database import MAX_ROW_ID
from scanner.portal.account import Account
from scanner.portal.state import FAILED_SIGN_IN_LIMIT, UPLOAD_LIMIT, Portal

T = TypeVar("T")

_MAX_FORM_FIELDS = 20
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}


class SignedOutError(Exception):
    """A page was requested without a valid session."""


def get_portal(request: Request) -> Portal:
    portal: Portal = request.app.state.portal
    return portal


def get_cookie(request: Request) -> str:
    """Return the session id or, before sign-in, a random value that seeds the CSRF token."""
    return request.cookies.get(_get_cookie_name(request), "")


def set_cookie(request: Request, response: Response, value: str) -> Response:
    """Set the cookie, or delete it if `value` is empty, and return `response`."""
    max_age = int(SESSION_LIFETIME.total_seconds()) if value else 0
    name = _get_cookie_name(request)
    response.set_cookie(name, value, max_age, secure=_is_https(request), httponly=True)
    return response


def compute_csrf_token(cookie: str) -> str:
    return hmac.digest(cookie.encode(errors="replace"), b"csrf", "sha256").hex()


def authenticate_token(request: Request, token: str, resolve: Callable[[str], T | None]) -> T:
    """Return `resolve(token)`, or raise a 401 error. Failures are rate-limited per client."""
    portal = get_portal(request)
    client_host = request.client.host if request.client else ""
    portal.enforce_rate_limit(FAILED_SIGN_IN_LIMIT, client_host, consume=False)
    if (result := resolve(token)) is None:
        portal.enforce_rate_limit(FAILED_SIGN_IN_LIMIT, client_host)
        raise HTTPException(401, "the token is invalid or revoked", _CHALLENGE_HEADERS)
    return result


def _is_https(request: Request) -> bool:
    return (get_portal(request).settings.portal_url or "").startswith("https:")


def _get_cookie_name(request: Request) -> str:
    """Return the cookie's name. The prefix prevents a sibling subdomain from setting it."""
    return "__Host-loraguard" if _is_https(request) else "loraguard"


def _authenticate_session(request: Request) -> Account:
    portal = get_portal(request)
    if (owner := portal.registry.owners.find_by_session(get_cookie(request))) is None:
        raise SignedOutError
    request.state.owner = owner
    return Account(portal, owner)


def _authenticate_bearer(request: Request) -> Account:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        message = "send your token as `Authorization: Bearer TOKEN`"
        raise HTTPException(401, message, _CHALLENGE_HEADERS)
    portal = get_portal(request)
    return Account(portal, authenticate_token(request, token, portal.registry.owners.find_by_token))


SessionAccount = Annotated[Account, Depends(_authenticate_session)]
TokenAccount = Annotated[Account, Depends(_authenticate_bearer)]


def _check_csrf(request: Request, form: FormData) -> FormData:
    cookie = get_cookie(request)
    csrf_token = str(form.get("csrf", "")).encode(errors="replace")
    is_valid = hmac.compare_digest(csrf_token, compute_csrf_token(cookie).encode())
    is_same_origin = request.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
    if not (cookie and is_same_origin and is_valid):
        raise HTTPException(403, "this form has expired or came from another site: reload it")
    return form


async def _read_form(request: Request) -> FormData:
    return _check_csrf(request, await request.form(max_files=0, max_fields=_MAX_FORM_FIELDS))


async def _read_uploaded_form(request: Request, account: SessionAccount) -> FormData:
    """Parse an upload after authentication, and in memory, so that no key is written to disk."""
    account.portal.enforce_rate_limit(UPLOAD_LIMIT, account.owner.id)
    if not request.headers.get("Content-Type", "").startswith("multipart/form-data"):
        raise HTTPException(400, "a key must be sent as multipart/form-data")
    parser = MultiPartParser(
        request.headers, request.stream(), max_files=1, max_fields=_MAX_FORM_FIELDS
    )
    parser.spool_max_size = account.settings.upload_mib * 2**20
    try:
        return _check_csrf(request, await parser.parse())
    except (MultiPartException, ValueError):  # The cause may quote the key.
        raise HTTPException(400, "the upload is malformed, or has too many parts") from None


async def _read_uploaded_body(request: Request, account: TokenAccount) -> bytes:
    account.portal.enforce_rate_limit(UPLOAD_LIMIT, account.owner.id)
    return await request.body()


Form = Annotated[FormData, Depends(_read_form)]
UploadedForm = Annotated[FormData, Depends(_read_uploaded_form)]
UploadedBody = Annotated[bytes, Depends(_read_uploaded_body)]
Cursor = Annotated[int, Query(ge=0, le=MAX_ROW_ID)]
"""The id of the last row of the previous page."""
