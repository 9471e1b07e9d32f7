"""Packets, the probes that they yield, and the commitment over them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from pydantic import AwareDatetime, Field

from watermarking.errors import KeyFileError
from watermarking.keys import protocol
from watermarking.keys.carriers import Carrier, PacketCarriers
from watermarking.keys.derivation import compute_digest, derive_secret, draw_integers, draw_signs
from watermarking.keys.parts import TriggerPart
from watermarking.module_names import ModuleKey
from watermarking.records import Int8Array, Record

Polarity = Literal["yang", "yin"]

MAX_TIMESTAMPS = 4
MAX_TOKEN_BYTES = 48 * 2**10


@dataclass(frozen=True)
class Probe:
    """A trigger and its target, both as indices into the word pool."""

    polarity: Polarity
    trigger: tuple[int, ...] = field(repr=False)
    target: tuple[int, ...] = field(repr=False)

    @property
    def sign(self) -> int:
        """The sign of the marked adapter under which the probe fires."""
        return 1 if self.polarity == "yang" else -1


@dataclass(frozen=True)
class Packet:
    """A part of a release that is conclusive, and can be disclosed, independently of the others."""

    index: int
    seed: bytes = field(repr=False)
    trigger_part: TriggerPart | None
    tag: PacketCarriers | None = None
    withheld_binding: str | None = None
    """The binding of `tag` in a key without carriers, which preserves the packet's hash."""

    @property
    def triggers(self) -> TriggerPart:
        if self.trigger_part is None:
            raise KeyFileError("this release has no triggers")
        return self.trigger_part

    @property
    def hash(self) -> str:
        tag_binding = self.tag.binding if self.tag else self.withheld_binding
        return compute_packet_hash(self.seed, self.trigger_part, tag_binding)

    def draw_tag_signs(self, carrier: Carrier) -> Int8Array:
        """Draw the signs N, [rows, inputs] of ±1, for one of this packet's carriers."""
        seed = derive_secret(self._tag_seed, f"signs/{carrier.module}")
        return draw_signs(seed, (carrier.row_count, carrier.shape[1]))

    @cached_property
    def _tag_seed(self) -> bytes:
        if self.tag is None:
            raise KeyFileError("this release has no tag")
        return derive_secret(self.seed, f"tag/{self.tag.binding}")

    @property
    def probes(self) -> list[Probe]:
        seed = derive_secret(self.seed, f"triggers/{self.triggers.binding}")
        draw_words = partial(draw_integers, seed, bound=protocol.POOL_SIZE)
        return [
            Probe(
                polarity="yin" if number % 2 else "yang",
                trigger=draw_words(f"trigger/{number}", protocol.TRIGGER_WORD_COUNT),
                target=draw_words(f"target/{number}", protocol.TARGET_WORD_COUNT),
            )
            for number in range(protocol.PROBES_PER_PACKET)
        ]


def list_probes(packets: Sequence[Packet]) -> list[Probe]:
    """Return the text probes of all `packets`, in order."""
    return [probe for packet in packets for probe in packet.probes]


def are_tags_linked(packets: Sequence[Packet]) -> bool:
    """Return whether the signs of each of `packets` depend on the carriers of all of them."""
    tags = {packet.index: packet.tag for packet in packets if packet.tag}
    return all(
        tag.links[index : index + 1] == (other.carriers_digest,)
        for tag in tags.values()
        for index, other in tags.items()
    )


def compute_packet_hash(seed: bytes, triggers: TriggerPart | None, tag_binding: str | None) -> str:
    """Hash a packet. Only `tag_binding` is used, so it can be disclosed without its carriers."""
    parts = {"triggers": triggers.binding if triggers else None, "tag": tag_binding}
    bindings = {name: binding for name, binding in parts.items() if binding}
    return compute_digest("packet", {"seed": seed.hex(), "parts": bindings})


def compute_commitment(packet_hashes: Sequence[str], public_key: str) -> str:
    """Return the public digest that commits `public_key` to every packet of a release."""
    return compute_digest("commitment", {"packets": list(packet_hashes), "public_key": public_key})


class Timestamp(Record):
    """An RFC 3161 token on a commitment. The other fields repeat it, and prove nothing."""

    time: AwareDatetime
    authority: str = Field(max_length=500)
    token: str = Field(max_length=MAX_TOKEN_BYTES * 4 // 3, repr=False)
    """DER, in base64."""


def derive_bound_seed(root: bytes, public_key: str) -> bytes:
    """Bind a seed to `public_key`, so that no other key can commit to a disclosed packet."""
    return derive_secret(root, f"seed/{public_key}")


def find_carrier(packets: Sequence[Packet], module: ModuleKey) -> tuple[Packet, Carrier] | None:
    """Return the carrier of `module` with its packet. A release has at most one."""
    for packet in packets:
        if packet.tag and (carrier := packet.tag.by_module_key.get(module)):
            return packet, carrier
    return None
