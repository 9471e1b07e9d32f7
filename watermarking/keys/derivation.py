"""Hashes and random streams, specified to the byte so that keys depend on no library version."""

import hashlib
import hmac
import json
import math
import struct
from collections.abc import Sequence

from watermarking.records import Int8Array

_DOMAIN = "loraguard/1/"


def encode_canonical_json(value: object) -> bytes:
    """Encode `value` as JSON with sorted keys, no spaces and ASCII escapes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def compute_digest(label: str, value: object) -> str:
    """Return the SHA-256 of a labeled JSON value, in hexadecimal."""
    return hashlib.sha256(encode_canonical_json([_DOMAIN + label, value])).hexdigest()


def derive_secret(secret: bytes, label: str) -> bytes:
    """Derive a child secret that reveals nothing about its parent or its siblings."""
    return hmac.digest(secret, (_DOMAIN + label).encode(), "sha256")


def draw_integers(seed: bytes, label: str, count: int, bound: int) -> tuple[int, ...]:
    """Draw `count` independent, uniform integers below `bound`."""
    if 2**16 % bound:
        raise ValueError(f"an unbiased draw requires a bound that divides 65536, got {bound}")
    stream = hashlib.shake_256(derive_secret(seed, label)).digest(2 * count)
    return tuple(word % bound for word in struct.unpack(f">{count}H", stream))


def draw_signs(seed: bytes, shape: Sequence[int]) -> Int8Array:
    """Draw an array of ±1 from the SHAKE-256 stream of `seed`."""
    import numpy as np

    count = math.prod(shape)
    octets = np.frombuffer(hashlib.shake_256(seed).digest(-(-count // 8)), np.uint8)
    return np.unpackbits(octets, count=count).view(np.int8).reshape(shape) * 2 - 1
