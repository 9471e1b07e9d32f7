"""Requesting and verifying RFC 3161 timestamps on commitments."""

import asyncio
import base64
import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from asn1crypto import cms, tsp, x509
from pyhanko.keys import load_certs_from_pemder
from pyhanko.sign.timestamps import TimeStamper
from pyhanko.sign.timestamps.common_utils import handle_tsp_response, set_tsp_headers
from pyhanko.sign.validation.generic_cms import validate_tst_signed_data
from pyhanko.sign.validation.status import TimestampSignatureStatus
from pyhanko_certvalidator import ValidationContext

from scanner.evidence.errors import TimestampError
from scanner.http import HttpError, ResponseTooLargeError, send_request
from watermarking.errors import format_error
from watermarking.keys.packets import MAX_TOKEN_BYTES, Timestamp

Roots = Sequence[x509.Certificate]

_PINNED_ROOTS_PATH = Path(__file__).with_name("timestamp_roots.pem")
_TIMEOUT_SECONDS = 30
_MAX_CLOCK_SKEW = timedelta(hours=1)

# Without a handler, pyHanko prints a traceback for each untrusted certificate chain.
logging.getLogger("pyhanko").addHandler(logging.NullHandler())


def request_timestamp(authority_url: str, commitment: str) -> Timestamp:
    """Request a timestamp. The authority receives only `commitment`, which is a hash."""
    nonce, query = TimeStamper().request_cms(bytes.fromhex(commitment), "sha256")
    try:
        response = send_request(
            "POST",
            authority_url,
            timeout=_TIMEOUT_SECONDS,
            max_bytes=MAX_TOKEN_BYTES,
            headers=set_tsp_headers({}),
            content=query.dump(),
            proxy_policy="any_scheme",  # The query is only a hash, and the response is signed.
        )
    except ResponseTooLargeError as error:
        raise TimestampError("the authority's response is too long to be a timestamp") from error
    except HttpError as error:
        raise TimestampError(f"cannot reach the authority ({error})") from error
    if not response.is_success:
        raise TimestampError(f"the authority responded with status {response.status_code}")
    try:
        token = handle_tsp_response(tsp.TimeStampResp.load(response.content), nonce).dump()
    except Exception as error:  # The ASN.1 parser's exceptions have no common base class.
        raise TimestampError(f"the authority gave no timestamp ({format_error(error)})") from error
    return _parse_token(base64.b64encode(token).decode(), commitment, roots=[])[0]


def verify_timestamp(timestamp: Timestamp, commitment: str, roots: Roots) -> bool:
    """Return whether `timestamp` chains to one of `roots`.

    Raise TimestampError unless its token is intact, covers `commitment`, and equals its fields.
    """
    parsed_timestamp, is_trusted = _parse_token(timestamp.token, commitment, roots)
    if parsed_timestamp != timestamp:
        raise TimestampError("a timestamp's token has another time or authority than is claimed")
    return is_trusted


def load_trusted_roots(extra_paths: Sequence[Path]) -> Roots:
    """Load the roots that are pinned in this package, and those in `extra_paths`.

    A TLS root store drops old roots, and every timestamp under them would then fail.
    """
    try:
        roots = list(load_certs_from_pemder([_PINNED_ROOTS_PATH, *extra_paths]))
        for root in roots:
            root.subject.native  # noqa: B018 - parsing is lazy.
    except (OSError, ValueError, TypeError) as error:
        raise TimestampError(f"cannot read a root certificate ({format_error(error)})") from error
    return roots


def _parse_token(token: str, commitment: str, roots: Roots) -> tuple[Timestamp, bool]:
    """Validate the base64 `token`, and return its timestamp and whether it chains to `roots`."""

    def get_imprint(algorithm: str) -> bytes:
        if algorithm != "sha256":
            raise ValueError("a commitment is a SHA-256 hash")
        return bytes.fromhex(commitment)

    try:
        content = cms.ContentInfo.load(base64.b64decode(token, validate=True))["content"]
        time = content["encap_content_info"]["content"].parsed["gen_time"].native.astimezone(UTC)
        # Validate as of the token's time, since it must outlive its authority's certificate.
        context = ValidationContext(trust_roots=roots, moment=time, allow_fetching=False)
        fields = asyncio.run(validate_tst_signed_data(content, context, get_imprint))
        status = TimestampSignatureStatus(**fields)
    except Exception as error:  # The ASN.1 parser's exceptions have no common base class.
        raise TimestampError(f"a timestamp cannot be read ({format_error(error)})") from error
    if not (status.intact and status.valid):
        raise TimestampError("a timestamp has been altered, or is for another commitment")
    if time > datetime.now(UTC) + _MAX_CLOCK_SKEW:
        raise TimestampError("a timestamp is in the future")
    authority = status.signing_cert.subject.human_friendly[:500]
    return Timestamp(time=time, authority=authority, token=token), bool(status.trusted)
