"""Encryption of owners' keys at rest, under a secret that is stored outside the database."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field, TypeAdapter

from registry.database import RegistryError
from watermarking.files import write_private_file
from watermarking.keys.derivation import derive_secret
from watermarking.keys.fingerprint import Fingerprint
from watermarking.keys.key import Key

KeyOrFingerprint = Annotated[Key | Fingerprint, Field(discriminator="format")]
"""What an owner registers."""

_FORMAT = b"\x01"
_NONCE_BYTES = 12
HEADER_BYTES = len(_FORMAT) + _NONCE_BYTES


@cache
def _get_key_parser() -> TypeAdapter[KeyOrFingerprint]:
    """Build the parser lazily, since most short commands decrypt no key."""
    return TypeAdapter(KeyOrFingerprint, config={"hide_input_in_errors": True})


class VaultError(RegistryError):
    """The vault key is missing or wrong, which only the operator can fix."""


@dataclass
class Vault:
    """An encrypted value is a format byte, a nonce, and AES-256-GCM output bound to `name`."""

    _path: Path

    def create_if_missing(self) -> None:
        if not self._path.exists():
            write_private_file(self._path, AESGCM.generate_key(256).hex().encode() + b"\n")

    def decrypt_key(self, ciphertext: bytes, key_id: str) -> KeyOrFingerprint:
        return _get_key_parser().validate_json(self.decrypt(ciphertext, key_id))

    def encrypt(self, plaintext: bytes, name: str) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        cipher = AESGCM(self._read_secret())
        return _FORMAT + nonce + cipher.encrypt(nonce, plaintext, name.encode())

    def decrypt(self, ciphertext: bytes, name: str) -> bytes:
        body = ciphertext.removeprefix(_FORMAT)
        cipher = AESGCM(self._read_secret())
        try:
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], name.encode())
        except InvalidTag as error:
            message = f"{self._path} does not decrypt {name}: restore this registry's vault key"
            raise VaultError(message) from error

    def derive_secret(self, label: str) -> bytes:
        """Derive an independent secret for `label` from the vault key."""
        return derive_secret(self._read_secret(), f"vault/{label}")

    def _read_secret(self) -> bytes:
        try:
            secret = bytes.fromhex(self._path.read_text(encoding="ascii"))
            AESGCM(secret)
        except (OSError, ValueError):
            message = f"the vault key {self._path} is missing or damaged: restore it from a backup"
            raise VaultError(message) from None  # A decoding error would contain the secret.
        return secret
