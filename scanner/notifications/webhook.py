"""Signed webhook requests, which reach a private network only if the operator allows it."""

import base64
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx2
import standardwebhooks

from registry.contacts import Webhook
from scanner.deadlines import Deadline
from scanner.http import create_client
from scanner.notifications.errors import DeliveryError

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

MAX_URL_LENGTH = 2000
DEADLINE_SECONDS = 15.0
_CONNECT_TIMEOUT_SECONDS = 4.0
_GLOBAL_UNICAST = ip_network("2000::/3")


def create_webhook(url: str, allowed_networks: Networks) -> Webhook:
    """Validate `url`, and create a webhook for it with a new signing secret."""
    _resolve_permitted_addresses(parse_webhook_url(url), allowed_networks)
    return Webhook(url=url, secret=f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}")


def post_webhook(webhook: Webhook, message_id: str, body: str, allowed_networks: Networks) -> None:
    """Post the JSON `body`, signed as in Standard Webhooks. Raise DeliveryError on failure."""
    url = parse_webhook_url(webhook.url)
    now = datetime.now(UTC)
    headers = {
        "Host": url.netloc.decode(),
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(webhook.secret).sign(message_id, now, body),
    }
    *other_addresses, last_address = _resolve_permitted_addresses(url, allowed_networks)
    extensions = {"sni_hostname": url.raw_host.decode(), "deadline": Deadline(DEADLINE_SECONDS)}
    timeout = httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS)

    def post_to(address: Address) -> None:
        target = url.copy_with(host=str(address))
        with client.stream(
            "POST", target, headers=headers, content=body, timeout=timeout, extensions=extensions
        ) as response:
            if not response.is_success:
                hint = ", and redirects are not followed" if response.is_redirect else ""
                status = response.status_code
                raise DeliveryError(f"the webhook responded with status {status}{hint}")

    try:
        # A proxy would resolve the host name again.
        with create_client(DEADLINE_SECONDS, "never") as client:
            for address in other_addresses:
                with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                    return post_to(address)
            return post_to(last_address)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        # The cause contains the URL.
        raise DeliveryError(f"the webhook could not be reached ({type(error).__name__})") from None


def parse_webhook_url(text: str) -> httpx2.URL:
    """Parse `text`. Raise DeliveryError unless it is an HTTP or HTTPS URL."""
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text)
        is_valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 2**16
        if is_valid and len(text) <= MAX_URL_LENGTH:
            return url
    raise DeliveryError(f"a webhook is an https:// URL of up to {MAX_URL_LENGTH} characters")


def resolve_host(host: str) -> list[Address]:
    """Return the distinct addresses of `host`, in the resolver's order."""
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        # The cause may contain a part of the URL.
        raise DeliveryError("the webhook's host name cannot be resolved") from None
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in entries))


def is_public(address: Address) -> bool:
    """Return whether `address` is a unicast address on the public internet."""
    # Mapped, NAT64, 6to4 and Teredo addresses can all encode a private IPv4 address.
    if isinstance(address, IPv6Address) and (
        address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo
    ):
        return False
    return address.is_global and not address.is_multicast


def _resolve_permitted_addresses(url: httpx2.URL, allowed_networks: Networks) -> list[Address]:
    """Resolve and validate the host of `url`. Connect only to these, to prevent DNS rebinding."""
    addresses = resolve_host(url.raw_host.decode())
    for address in addresses:
        if any(address in network for network in allowed_networks):
            continue
        if not is_public(address):
            raise DeliveryError("the webhook resolves to a private address, which is not allowed")
        if url.scheme != "https":
            raise DeliveryError("a webhook on the internet needs https://")
    return addresses
