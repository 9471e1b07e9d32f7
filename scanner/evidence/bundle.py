"""Signing and reading `evidence.json`. Does not import torch."""

import json
from pathlib import Path
from typing import Any, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field

from scanner.evidence.claim import Claim
from scanner.evidence.errors import EvidenceError, FalseClaimError
from watermarking.errors import format_error
from watermarking.keys.derivation import compute_digest
from watermarking.keys.key import Key
from watermarking.keys.packets import compute_commitment, derive_bound_seed
from watermarking.records import Record, check_json_size

BUNDLE_FILE = "evidence.json"
BUNDLE_VERSION = 3
MAX_BUNDLE_BYTES = 256 * 2**20


class _Bundle(Record):
    format: Literal["loraguard-evidence"] = "loraguard-evidence"
    version: int = Field(default=BUNDLE_VERSION, ge=1)
    claim: dict[str, Any]
    """The JSON fields exactly as they were signed."""
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")


def sign_claim(claim: Claim, key: Key) -> bytes:
    """Sign `claim` with `key`, and return the content of `evidence.json`."""
    fields = claim.model_dump(mode="json")
    signature = key.signing_key.sign(_hash_claim(fields)).hex()
    return _Bundle(claim=fields, signature=signature).model_dump_json(indent=1).encode() + b"\n"


def read_bundle_file(path: Path) -> bytes:
    """Read the bundle at `path`, which may also be its directory, up to MAX_BUNDLE_BYTES."""
    with (path / BUNDLE_FILE if path.is_dir() else path).open("rb") as file:
        bundle_json = file.read(MAX_BUNDLE_BYTES + 1)
    if len(bundle_json) > MAX_BUNDLE_BYTES:
        raise EvidenceError(f"{path} is over the limit of {MAX_BUNDLE_BYTES >> 20} MiB")
    return bundle_json


def read_claim(bundle_json: bytes) -> Claim:
    """Parse a bundle, and verify its signature and commitment, but not its measurements."""
    try:
        check_json_size(bundle_json)
        fields = json.loads(bundle_json)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > BUNDLE_VERSION:
            raise EvidenceError(f"the bundle has version {version}: upgrade LoRAGuard")
        bundle = _Bundle.model_validate(fields)
        claim = Claim.model_validate(bundle.claim, by_name=False)  # Only the signed names.
        signer = Ed25519PublicKey.from_public_bytes(bytes.fromhex(claim.claimant.public_key))
        signer.verify(bytes.fromhex(bundle.signature), _hash_claim(bundle.claim))
        # Encoding rejects lone surrogates, which Python's JSON parser accepts.
        json.dumps(bundle.claim, ensure_ascii=False).encode()
        packet = claim.disclosed_packet
        packet_hash = packet.hash  # It decodes the carriers, which can raise ValueError.
    except (ValueError, RecursionError) as error:
        # The file may be a key that was passed by mistake, and the cause would contain its text.
        raise FalseClaimError(f"this is not an evidence bundle: {format_error(error)}") from None
    except InvalidSignature as error:
        raise FalseClaimError("the bundle's signature is invalid") from error
    public_key = claim.claimant.public_key
    if claim.release.packet_hashes[packet.index] != packet_hash:
        raise FalseClaimError("the disclosed packet is not one of the release's")
    if compute_commitment(claim.release.packet_hashes, public_key) != claim.release.commitment:
        raise FalseClaimError("the packet hashes and the public key do not give the commitment")
    root = packet.root and bytes.fromhex(packet.root)
    if root and derive_bound_seed(root, public_key).hex() != packet.seed:
        raise FalseClaimError("the disclosed packet is not bound to the claimant's public key")
    return claim


def _hash_claim(fields: dict[str, Any]) -> bytes:
    return bytes.fromhex(compute_digest("evidence", fields))
