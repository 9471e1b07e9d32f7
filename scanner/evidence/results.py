"""The measurements in a bundle, and the decoy keys that validate them. Does not import torch."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field, FiniteFloat, StringConstraints

from scanner.evidence.errors import FalseClaimError
from watermarking.keys import protocol
from watermarking.keys.derivation import derive_secret
from watermarking.keys.packets import Packet, Polarity
from watermarking.records import Record
from watermarking.results.trials import ModuleSet, Operation, Score

DECOY_COUNT = 50
MAX_FALSE_REJECTION_RATE = 1e-12
"""Bounds the probability that a valid statistic fails either test of `validate_decoys`."""
WITHHELD = "[withheld]"
"""Replaces each word of a suspect's output that might belong to an undisclosed packet."""

Base64Png = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]+=*$", max_length=2**19)]


class SignedRecord(Record):
    """A part of a claim. A field's alias is its signed JSON name, and must never change."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ClaimedResult(SignedRecord):
    """The result of one test with the disclosed packet alone."""

    has_z_statistic: ClassVar[bool] = True
    """Whether the statistic is a z-score, in the field `z`. Otherwise it is -log10 p."""

    operation: Operation | None
    log10_p: FiniteFloat = Field(le=0)
    decoys: tuple[FiniteFloat, ...] = Field(default=(), max_length=DECOY_COUNT, fail_fast=True)
    """The suspect's statistic under each decoy key."""

    def validate_decoys(self) -> None:
        """Raise FalseClaimError if the largest decoy score or their sum is implausible as noise.

        A p-value assumes a known tail for the score under a random key, which the decoys sample.
        A score's surprisal is z²/2 for a sub-Gaussian z, and -ln p for a p-value. The largest has a
        union bound. The sum has the Chernoff bound of a Gamma distribution, whose shape is 1/2 for
        each z and 1 for each p-value.
        """
        if not self.decoys:
            return
        if self.has_z_statistic:
            surprisals = [score * score / 2 for score in self.decoys]
            shape = len(surprisals) / 2
        else:
            surprisals = [abs(score) * math.log(10) for score in self.decoys]
            shape = len(surprisals)
        threshold = -math.log(MAX_FALSE_REJECTION_RATE)
        ratio = sum(surprisals) / shape
        has_outlier = max(surprisals) > threshold + math.log(2 * len(surprisals))
        if has_outlier or (ratio > 1 and shape * (ratio - 1 - math.log(ratio)) > threshold):
            raise FalseClaimError(
                f"the decoy keys score from {min(self.decoys):.1f} to {max(self.decoys):.1f}, "
                "which is not noise, so the p-value is invalid for this key and file"
            )


class TagResult(ClaimedResult):
    view: str
    z: FiniteFloat
    module_count: int = Field(alias="modules")
    """The number of the packet's modules that the suspect has."""
    sign_count: int = Field(alias="signs")


class TriggerResult(ClaimedResult):
    """The result of the best trigger trial, with the parameters that identify the trial."""

    kind: ClassVar[str]
    """The `TriggerPart.kind` that produces this type of result."""

    operation: Operation
    score: Score
    scale: float = Field(alias="strength")
    modules: ModuleSet

    @property
    def log10_p_tolerance(self) -> float:
        """How far the same test on other hardware may differ from `log10_p`."""
        return max(2, 0.1 * abs(self.log10_p))


class Observation(SignedRecord):
    """The output for one text probe under one sign of the suspect."""

    output: str
    ranks: tuple[Annotated[int, Field(ge=1, le=protocol.POOL_SIZE)], ...] = Field(
        min_length=protocol.TARGET_WORD_COUNT, max_length=protocol.TARGET_WORD_COUNT, fail_fast=True
    )
    """The rank of each target word in the pool, under the result's `score`."""


class TextRecord(SignedRecord):
    polarity: Polarity = Field(alias="side")
    trigger: str
    target: str
    base_output: str
    added: Observation
    subtracted: Observation

    @property
    def outputs(self) -> dict[int, str]:
        """The output under each sign of the suspect, where 0 is the base model alone."""
        return {0: self.base_output, 1: self.added.output, -1: self.subtracted.output}


class TextResult(TriggerResult):
    kind = "text"
    has_z_statistic = False

    probes: tuple[TextRecord, ...] = Field(
        min_length=protocol.PROBES_PER_PACKET, max_length=protocol.PROBES_PER_PACKET, fail_fast=True
    )
    quantized: bool | None = None
    """Whether the base model was quantized. None before bundle version 3."""


class ImageRecord(SignedRecord):
    """One image probe and its outputs. `added` and `subtracted` are None if withheld."""

    polarity: Polarity = Field(alias="side")
    trigger: str
    target: Base64Png
    base: Base64Png
    added: Base64Png | None
    subtracted: Base64Png | None


class ImageResult(TriggerResult):
    kind = "image"

    z: FiniteFloat
    probes: tuple[ImageRecord, ...] = Field(alias="pictures", fail_fast=True)


AnyTriggerResult = TextResult | ImageResult


def derive_decoys(packet: Packet) -> list[Packet]:
    """Derive decoy packets from the seed of `packet`, so that a claimant cannot choose them."""
    seeds = (derive_secret(packet.seed, f"decoy/{index}") for index in range(DECOY_COUNT))
    return [replace(packet, seed=seed) for seed in seeds]
