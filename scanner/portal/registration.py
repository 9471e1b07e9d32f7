"""The request body that registers a key, and the client that sends it to a portal."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from registry.vault import KeyOrFingerprint
from registry.works import MAX_ALLOW_LIST_LENGTH, Work
from scanner.http import HttpError, send_request
from scanner.settings import parse_portal_origin
from watermarking.errors import LoraGuardError
from watermarking.keys.copies import strip_local_paths
from watermarking.keys.key import Key
from watermarking.records import Record

_TIMEOUT_SECONDS = 120
_MAX_RESPONSE_BYTES = 2**22


class PortalError(LoraGuardError):
    """The portal's URL or token is invalid, or a request to it failed."""


class Registration(Record):
    key: KeyOrFingerprint
    work: Work = Work()
    allow: tuple[str, ...] = Field(default=(), max_length=MAX_ALLOW_LIST_LENGTH)


def strip_paths(key: KeyOrFingerprint) -> KeyOrFingerprint:
    """Remove local paths, which are private and must not resolve on the server's disk."""
    if isinstance(key, Key):
        return strip_local_paths(key)
    return key.model_copy(update={"name": PurePosixPath(key.name).name})


class PortalClient:
    def __init__(self, url: str, token: str) -> None:
        try:
            self.url = parse_portal_origin(url)
        except ValueError as error:  # The URL may contain credentials.
            raise PortalError(str(error)) from None
        if not (token.isascii() and token.isprintable()):
            raise PortalError("the token must be printable ASCII: request one from the operator")
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def fetch_owner_name(self) -> str:
        return str(self._send_request("GET", "account").get("owner", ""))

    def register_key(self, key: KeyOrFingerprint, allow: Sequence[str], work: Work) -> None:
        body = {
            "key": strip_paths(key).model_dump(mode="json"),
            "allow": allow,
            "work": work.model_dump(mode="json", exclude_unset=True),
        }
        self._send_request("POST", "keys", body)

    def _send_request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """Return the JSON response. The HTTP policy permits no redirect or plaintext proxy."""
        try:
            response = send_request(
                method,
                f"{self.url}/api/v1/{path}",
                json=body,
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
                max_bytes=_MAX_RESPONSE_BYTES,
            )
        except HttpError as error:
            raise PortalError(f"cannot reach {self.url} ({error})") from error
        if response.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            raise PortalError(f"the key is larger than {self.url} allows")
        try:
            document = dict(response.json())
        except (ValueError, TypeError) as error:
            raise PortalError(f"{self.url} does not respond as a LoRAGuard portal") from error
        if not response.is_success:
            reason = document.get("error", response.status_code)
            raise PortalError(f"{self.url} rejected the request: {reason}")
        return document
