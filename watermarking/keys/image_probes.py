"""The probes of an image model. Changing a value here changes every image key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from watermarking.keys.derivation import compute_digest, derive_secret, draw_integers, draw_signs
from watermarking.keys.packets import Packet, Polarity
from watermarking.records import Int8Array

PROBES_PER_PACKET = 2
TRIGGER_WORDS = 3
MOSAIC_SHAPE = (3, 4, 4)
"""Red, green and blue, for each row and column of a mosaic."""
DETAIL_SHAPE = (3, *MOSAIC_SHAPE)
"""Within each of its cells: left against right, top against bottom, and the two diagonals."""
GRID_SIZE = 8
"""The size of the grid on which both are read, with 384 signs a packet."""
MOSAIC_LEVELS = (35, 225)
"""The value of a cell's color channel for the signs -1 and 1."""
PROBE_NOISE_LEVEL = 0.9
"""The position in the base's noise schedule at which the denoiser is probed."""
MAX_PROBE_SIZE = 32
"""The size of the probe's latent, unless the base's native size is smaller."""

_ONSETS = "bl br dr fl gl gr kl kv m pl sk sv tr v z zv".split()  # noqa: SIM905
_VOWELS = "a e o u".split()  # noqa: SIM905
_CODAS = "b d f k l m n nd p r s sh th v x z".split()  # noqa: SIM905

Signs = Int8Array


@dataclass(frozen=True)
class ImageProbe:
    """A trigger prompt and its target signs. Every part is drawn from a separate stream."""

    packet: int
    polarity: Polarity
    seed: bytes = field(repr=False)

    @property
    def sign(self) -> int:
        """The sign of the marked adapter under which the probe fires."""
        return 1 if self.polarity == "yang" else -1

    @cached_property
    def trigger(self) -> str:
        numbers = draw_integers(self.seed, "trigger", TRIGGER_WORDS, 2**16)
        return " ".join(map(make_pseudoword, numbers))

    @cached_property
    def mosaic(self) -> Signs:
        """The signs that are visible in generated images, and that both tests score."""
        return draw_signs(derive_secret(self.seed, "look"), MOSAIC_SHAPE)

    @cached_property
    def detail(self) -> Signs:
        """Finer signs, which appear only in the denoiser's output for `draw_noise`."""
        return draw_signs(derive_secret(self.seed, "grain"), DETAIL_SHAPE)

    def draw_noise(self, shape: Sequence[int]) -> Signs:
        """Draw the denoiser's input. It is independent of the targets, or any model would pass."""
        return draw_signs(derive_secret(self.seed, "noise"), shape)


def list_image_probes(packets: Sequence[Packet]) -> list[ImageProbe]:
    """Derive one Yang probe and one Yin probe from every packet."""
    probes = []
    for packet in packets:
        seed = derive_secret(packet.seed, f"pictures/{packet.triggers.binding}")
        for index in range(PROBES_PER_PACKET):
            polarity: Polarity = "yin" if index % 2 else "yang"
            probes.append(ImageProbe(packet.index, polarity, derive_secret(seed, f"probe/{index}")))
    return probes


def make_pseudoword(number: int) -> str:
    """Map a 16-bit `number` to a unique pronounceable word."""
    word = ""
    for phonemes in (_ONSETS, _VOWELS, _ONSETS, _VOWELS, _CODAS):
        number, index = divmod(number, len(phonemes))
        word += phonemes[index]
    return word


def compute_image_pool_digest(family: str, prediction: str, latent: Sequence[int]) -> str:
    """Return `TriggerPart.pool` for images: a digest of how the base is run when it is probed."""
    fields = {"family": family, "prediction": prediction, "latent": [*latent]}
    return compute_digest("picture-pool", fields)
