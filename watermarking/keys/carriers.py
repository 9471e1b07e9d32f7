"""The tag's part of a key: the untagged rows that its signs were added to. No torch."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import not_
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from watermarking.keys import protocol
from watermarking.keys.derivation import compute_digest
from watermarking.keys.parts import BaseIdentity
from watermarking.module_names import ModuleKey, normalize_module_name
from watermarking.records import Hex32, Int8Array, Layout, Record


class Carrier(Record):
    """Selected pairs of one module's singular vectors, as signed bytes in base64."""

    module: str
    shape: tuple[PositiveInt, PositiveInt]
    right: str = Field(repr=False)
    left: str = Field(repr=False)

    @classmethod
    def from_rows(cls, module: str, right: Int8Array, left: Int8Array) -> Self:
        """Encode `right`, [rows, inputs], and `left`, [rows, outputs]."""
        return cls(
            module=module,
            shape=(left.shape[1], right.shape[1]),
            right=base64.b64encode(right.tobytes()).decode(),
            left=base64.b64encode(left.tobytes()).decode(),
        )

    def decode_right_rows(self) -> Int8Array:
        """Return the right singular vectors, as [rows, inputs]."""
        return _decode_rows(self.right, self.shape[1])

    def decode_left_rows(self) -> Int8Array:
        """Return the left singular vectors, as [rows, outputs]."""
        return _decode_rows(self.left, self.shape[0])

    @cached_property
    def row_count(self) -> int:
        return (len(self.right.rstrip("=")) * 3 // 4) // self.shape[1]

    @cached_property
    def hash(self) -> str:
        left, right = (base64.b64decode(text, validate=True) for text in (self.left, self.right))
        sizes = tuple(self.row_count * width for width in self.shape)
        if (len(left), len(right)) != sizes or not 0 < self.row_count <= protocol.MAX_CARRIER_ROWS:
            raise ValueError(f"a carrier requires 1 to {protocol.MAX_CARRIER_ROWS} complete rows")
        return hashlib.sha256(right + left).hexdigest()


class PacketCarriers(Record):
    """The carriers of one packet. Every field is hashed into their signs."""

    carriers: tuple[Carrier, ...] = Field(min_length=1, fail_fast=True)
    base: BaseIdentity | None = Field(default=None, exclude_if=not_)
    """The only base that a `match` may subtract from a checkpoint. Its name is not hashed."""
    links: tuple[Hex32, ...] = Field(default=(), max_length=protocol.PACKET_COUNT, exclude_if=not_)
    """The `carriers_digest` of each packet of the release. Empty in format version 1.

    Without it, a claimant can resample the signs of each packet and sum the four best scores.
    """

    @cached_property
    def by_module_key(self) -> dict[ModuleKey, Carrier]:
        return {
            (normalize_module_name(carrier.module), carrier.shape): carrier
            for carrier in self.carriers
        }

    @cached_property
    def carriers_digest(self) -> str:
        entries = [[carrier.module, carrier.shape, carrier.hash] for carrier in self.carriers]
        return compute_digest("tag", entries)

    @cached_property
    def binding(self) -> str:
        if self.base is None and not self.links:
            return self.carriers_digest
        base = self.base and self.base.fingerprint
        fields = {"base": base, "carriers": self.carriers_digest, "links": self.links}
        return compute_digest("tag-2", fields)

    @model_validator(mode="after")
    def _validate_carriers(self) -> Self:
        _require_distinct_modules(self.carriers)
        if self.base and not self.base.files:
            raise ValueError("a tag's base requires at least one file hash")
        return self


class TagPart(Record):
    """The carriers of every packet of a release."""

    packets: tuple[PacketCarriers, ...] = Field(
        min_length=protocol.PACKET_COUNT, max_length=protocol.PACKET_COUNT, fail_fast=True
    )

    @classmethod
    def link_carriers(cls, groups: Iterable[Sequence[Carrier]]) -> Self:
        """Create a tag with a packet for each of `groups`, whose signs depend on all of them."""
        packets = [PacketCarriers(carriers=tuple(group)) for group in groups]
        links = tuple(packet.carriers_digest for packet in packets)
        linked = (PacketCarriers(carriers=packet.carriers, links=links) for packet in packets)
        return cls(packets=tuple(linked))

    @property
    def carriers(self) -> list[Carrier]:
        return [carrier for packet in self.packets for carrier in packet.carriers]

    @cached_property
    def modules(self) -> Layout:
        return {carrier.module: carrier.shape for carrier in self.carriers}

    def with_base(self, base: BaseIdentity | None) -> Self:
        """Return these carriers bound to `base`. Other file hashes give other signs."""
        packets = (
            PacketCarriers(carriers=packet.carriers, base=base, links=packet.links)
            for packet in self.packets
        )
        return type(self)(packets=tuple(packets))

    @property
    def has_zero_carrier(self) -> bool:
        """Whether the right rows of some carrier are all zero, which is `A` in base64."""
        return not all(carrier.right.strip("A=") for carrier in self.carriers)

    @model_validator(mode="after")
    def _validate_carriers(self) -> Self:
        # A disclosed carrier reveals its module's signs, so no other packet may rely on them.
        _require_distinct_modules(self.carriers)
        # One packet's base could otherwise be built from the signs of another packet.
        if any(packet.base != self.packets[0].base for packet in self.packets):
            raise ValueError("the packets of a tag are bound to different bases")
        return self


def _require_distinct_modules(carriers: Sequence[Carrier]) -> None:
    if len({normalize_module_name(carrier.module) for carrier in carriers}) < len(carriers):
        raise ValueError("a module has two carriers")


def _decode_rows(text: str, width: int) -> Int8Array:
    import numpy as np

    return np.frombuffer(base64.b64decode(text, validate=True), np.int8).reshape(-1, width)
