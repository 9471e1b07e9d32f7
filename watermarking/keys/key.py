"""An owner's key: one secret, and a release for each version of the work that it marked."""

import secrets
from datetime import UTC, datetime, timedelta
from operator import not_
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import AwareDatetime, Field, model_validator

from watermarking.errors import KeyFileError
from watermarking.keys import protocol
from watermarking.keys.carriers import TagPart
from watermarking.keys.derivation import compute_digest, derive_secret
from watermarking.keys.packets import (
    MAX_TIMESTAMPS,
    Packet,
    Timestamp,
    compute_commitment,
    derive_bound_seed,
)
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.module_names import normalize_module_name, pair_modules
from watermarking.records import Hex32, Layout, Record, TestName

MAX_RELEASES = 256


class Release(Record):
    """Public facts about one mark. The commitment can be published or timestamped."""

    number: int = Field(ge=1)
    created_at: AwareDatetime
    salt: Hex32
    """Prevents two copies of one key from deriving the same packets for their next release."""
    triggers: TriggerPart | None = None
    tag: TagPart | None = None
    commitment: Hex32
    bound: bool = False
    """Whether its seeds depend on the public key, so no other key can claim a disclosed seed."""
    withheld_tag: tuple[Hex32, ...] | None = Field(
        default=None,
        min_length=protocol.PACKET_COUNT,
        max_length=protocol.PACKET_COUNT,
        exclude_if=not_,
    )
    """Each packet's tag binding, in a copy of the key that has no carriers."""
    timestamps: tuple[Timestamp, ...] = Field(
        default=(), max_length=MAX_TIMESTAMPS, exclude_if=not_, fail_fast=True
    )

    @property
    def tag_base(self) -> BaseIdentity | None:
        """The base whose file hashes were hashed into the tag's signs, or None if unbound.

        `triggers.base` is no substitute: the tag's signs do not depend on it.
        """
        return self.tag.packets[0].base if self.tag else None

    @property
    def earliest_copy_time(self) -> datetime:
        """The lower bound on a copy's creation time, which allows one day of clock skew."""
        return self.created_at - timedelta(days=1)

    def select_tests(self, layout: Layout) -> list[TestName]:
        """Return the tests that apply to an adapter with `layout`."""
        tests: list[TestName] = []
        if self.triggers and self.triggers.fits_layout(layout):
            tests.append("triggers")
        modules = self.tag.modules.items() if self.tag else ()
        if pair_modules({(normalize_module_name(name), shape) for name, shape in modules}, layout):
            tests.append("tag")
        return tests

    @model_validator(mode="after")
    def _validate_parts(self) -> Self:
        if not (self.triggers or self.tag or self.withheld_tag):
            raise ValueError("a release needs triggers or a tag")
        if self.tag and self.withheld_tag:
            raise ValueError("a tag cannot be both present and withheld")
        return self


class Key(Record):
    """The content of a key file. Every packet and the signing key derive from `secret`."""

    format: Literal["loraguard-key"] = "loraguard-key"
    version: Literal[1, 2] = 1
    """The lowest format version that can express the releases. Version 2 adds base and links."""
    secret: Hex32 = Field(repr=False)
    releases: tuple[Release, ...] = Field(default=(), max_length=MAX_RELEASES, fail_fast=True)

    @classmethod
    def generate(cls) -> Self:
        """Create a key with a random secret and no release."""
        return cls(secret=secrets.token_hex(32))

    @property
    def signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._derive_secret("signing"))

    @property
    def public_key(self) -> str:
        return self.signing_key.public_key().public_bytes_raw().hex()

    @property
    def id(self) -> str:
        """The public identifier of the key."""
        return compute_digest("key-id", self.public_key)[:32]

    @property
    def modules(self) -> Layout:
        """The modules that any release marks, without aliases."""
        parts = (part for release in self.releases for part in (release.tag, release.triggers))
        modules = (module for part in parts if part for module in part.modules.items())
        return dict({normalize_module_name(module[0]): module for module in modules}.values())

    def derive_packets(self, release: Release) -> list[Packet]:
        """Derive the packets of `release`, in index order."""
        public_key = self.public_key
        packets = []
        for index in range(protocol.PACKET_COUNT):
            root = self.derive_packet_root(release, index)
            seed = derive_bound_seed(root, public_key) if release.bound else root
            tag = release.tag.packets[index] if release.tag else None
            binding = release.withheld_tag[index] if release.withheld_tag else None
            packets.append(Packet(index, seed, release.triggers, tag, binding))
        return packets

    def derive_packet_root(self, release: Release, index: int) -> bytes:
        """Derive the parent secret of a packet's seed. In an unbound release it is the seed."""
        return self._derive_secret(f"release/{release.number}/{release.salt}/packet/{index}")

    def with_release(
        self,
        triggers: TriggerPart | None,
        salt: str | None = None,
        tag: TagPart | None = None,
        *,
        bound: bool = True,
    ) -> Self:
        """Return this key with one more release, whose packets are new."""
        if len(self.releases) == MAX_RELEASES:
            raise KeyFileError(f"the key has reached {MAX_RELEASES} releases: start a new one")
        release = Release(
            salt=salt or secrets.token_hex(32),
            number=len(self.releases) + 1,
            created_at=datetime.now(UTC).replace(microsecond=0),
            triggers=triggers,
            tag=tag,
            bound=bound,
            commitment="0" * 64,
        )
        release = release.model_copy(update={"commitment": self._compute_commitment(release)})
        return type(self)(secret=self.secret, releases=(*self.releases, release))

    def _derive_secret(self, label: str) -> bytes:
        return derive_secret(bytes.fromhex(self.secret), label)

    def _compute_commitment(self, release: Release) -> str:
        packet_hashes = [packet.hash for packet in self.derive_packets(release)]
        return compute_commitment(packet_hashes, self.public_key)

    @model_validator(mode="after")
    def _validate_releases(self) -> Self:
        # A key with one changed digit would otherwise clear every stolen copy.
        for number, release in enumerate(self.releases, start=1):
            if (release.number, release.commitment) != (number, self._compute_commitment(release)):
                raise ValueError(f"release {number} does not agree with its commitment")
        # An earlier LoRAGuard then reports another version, and not a damaged key.
        tags = (release.tag for release in self.releases if release.tag)
        needs_version_2 = any(packet.base or packet.links for tag in tags for packet in tag.packets)
        object.__setattr__(self, "version", 2 if needs_version_2 else 1)
        return self
