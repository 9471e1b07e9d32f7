"""The signed content of an evidence bundle. Does not import torch."""

from collections.abc import Iterable
from typing import Literal, Self
from urllib.parse import quote

from pydantic import AwareDatetime, Field, NonNegativeInt, PositiveInt, model_validator

from registry.candidates import ArtifactHashes, Location
from registry.works import Work
from scanner.evidence.results import AnyTriggerResult, ClaimedResult, SignedRecord, TagResult
from watermarking.keys import protocol
from watermarking.keys.carriers import PacketCarriers
from watermarking.keys.packets import MAX_TIMESTAMPS, Packet, Timestamp, compute_packet_hash
from watermarking.keys.parts import TriggerPart
from watermarking.records import Hex32
from watermarking.results.trials import Operation
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P, LEAD_LOG10_P

Availability = Literal["current", "replaced", "unconfirmed"]
"""The weights are on the main branch; at the cited commit but not at its path on the main branch;
or are not confirmed to be online."""

_REPO_SEGMENT = r"[\w.-]*[\w-][\w.-]*"  # A URL would resolve "." and ".." to another repo.


class Claimant(SignedRecord):
    name: str
    public_key: Hex32


class DatedRelease(SignedRecord):
    """A release's commitment and dates. Only the timestamps can be verified."""

    created_at: AwareDatetime
    registered_at: AwareDatetime
    commitment: Hex32
    timestamps: tuple[Timestamp, ...] = Field(default=(), max_length=MAX_TIMESTAMPS, fail_fast=True)


class ClaimedRelease(DatedRelease):
    number: PositiveInt
    packet_hashes: tuple[Hex32, ...] = Field(
        min_length=protocol.PACKET_COUNT, max_length=protocol.PACKET_COUNT, fail_fast=True
    )


class CompetingKey(DatedRelease):
    """Another registered key that matches the same file. Its owner is not named."""

    same_owner: bool


class DisclosedPacket(SignedRecord):
    """The one packet that a bundle makes public."""

    index: int = Field(ge=0, lt=protocol.PACKET_COUNT)
    seed: Hex32
    root: Hex32 | None = None
    """`seed` derives from it and the claimant's public key. None for an unbound release."""
    triggers: TriggerPart | None
    tag: PacketCarriers | Hex32 | None = None
    """The carriers, or only their binding if they are withheld."""
    disclosed_at: AwareDatetime = Field(alias="opened_at")

    @property
    def packet(self) -> Packet:
        carriers = self.tag if isinstance(self.tag, PacketCarriers) else None
        return Packet(self.index, bytes.fromhex(self.seed), self.triggers, carriers)

    @property
    def hash(self) -> str:
        binding = self.tag.binding if isinstance(self.tag, PacketCarriers) else self.tag
        return compute_packet_hash(bytes.fromhex(self.seed), self.triggers, binding)


class ClaimedFile(SignedRecord):
    hub: str = Field(pattern=r"^https?://")
    repo: str = Field(pattern=f"^{_REPO_SEGMENT}(/{_REPO_SEGMENT})?$", max_length=200)
    commit: str
    path: str = Field(min_length=1, max_length=4096)
    weights_sha256: Hex32
    config_sha256: Hex32 | None
    first_seen_at: AwareDatetime
    """In this repo. Before version 3, in any repo."""
    content_first_seen_at: AwareDatetime | None = None
    """In any repo. A packet counts only if it was secret then. None before version 3."""
    availability: Availability | None = None
    """At the time of the export. None before version 3."""
    ignored_tensor_count: NonNegativeInt = Field(alias="ignored_tensors")
    skip_message: str | None = Field(alias="gap")
    """Why a part of the file was not tested."""

    @property
    def location(self) -> Location:
        return Location(self.hub, self.repo, self.commit, self.path)

    @property
    def hashes(self) -> ArtifactHashes:
        return ArtifactHashes(self.weights_sha256, self.config_sha256)

    @property
    def repo_url(self) -> str:
        return self.hub + quote(f"/{self.repo}")

    @property
    def file_url(self) -> str:
        return self.repo_url + quote(f"/resolve/{self.commit}/{self.path}")


class Credit(SignedRecord):
    """Excerpts from the suspect's model card at the cited commit."""

    has_card: bool
    license: str | None = Field(default=None, alias="licence")
    base_models: tuple[str, ...] = Field(default=(), fail_fast=True)
    mentions: tuple[str, ...] = Field(default=(), fail_fast=True)
    """Lines that contain the work's title or URL, or the owner's name, perhaps by coincidence."""
    whole_words: bool = False
    """False before version 3, when `mentions` also matched names inside other words."""


class Claim(SignedRecord):
    """The statement that a suspect file contains the claimant's watermark."""

    protocol: Literal[1] = protocol.VERSION
    created_at: AwareDatetime
    claimant: Claimant
    work: Work = Work()
    release: ClaimedRelease
    disclosed_packet: DisclosedPacket = Field(alias="opened")
    suspect: ClaimedFile
    credit: Credit | None = None
    """None if the model card could not be read."""
    competing_keys: tuple[CompetingKey, ...] = Field(default=(), alias="rivals", fail_fast=True)
    triggers: AnyTriggerResult | None
    tag: TagResult | None = None

    @property
    def results(self) -> list[ClaimedResult]:
        return [result for result in (self.triggers, self.tag) if result]

    @property
    def log10_p(self) -> float:
        """The best result's. P-values are never multiplied: each can be rerolled separately."""
        return min(result.log10_p for result in self.results)

    @property
    def operation(self) -> Operation | None:
        return select_operation(self.results)

    @property
    def meets_threshold(self) -> bool:
        return self.log10_p <= CONCLUSIVE_LOG10_P

    @property
    def is_conclusive(self) -> bool:
        return self.meets_threshold and self.disclosed_packet.root is not None

    @property
    def supports_notice(self) -> bool:
        """Whether a takedown notice can be written: it needs a file that is known to be online."""
        return self.is_conclusive and self.suspect.availability in ("current", "replaced")

    @model_validator(mode="after")
    def _validate_results(self) -> Self:
        packet = self.disclosed_packet.packet
        if (self.triggers and not packet.trigger_part) or (self.tag and not packet.tag):
            raise ValueError("a result requires the corresponding part of the disclosed packet")
        if self.triggers and self.triggers.kind != packet.triggers.kind:
            raise ValueError("the trigger result is for another kind of model than the packet")
        if not self.results:
            raise ValueError("the claim has no result")
        return self


def select_operation(results: Iterable[ClaimedResult]) -> Operation | None:
    """Return the operation of the strongest result that names one and is at least a lead."""
    leads = [result for result in results if result.operation and result.log10_p <= LEAD_LOG10_P]
    return min(leads, key=lambda result: result.log10_p).operation if leads else None
