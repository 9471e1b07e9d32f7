"""Recording a suspect's outputs for image triggers, and verifying the images in a bundle."""

import base64
import math
from collections.abc import Sequence
from io import BytesIO
from typing import cast

import numpy as np
from PIL import Image, ImageOps

from scanner.evidence.errors import EvidenceError, FalseClaimError
from scanner.evidence.results import ImageRecord, ImageResult, derive_decoys
from watermarking.adapters.adapter import LazyAdapter
from watermarking.keys.image_probes import ImageProbe, list_image_probes
from watermarking.keys.packets import Packet
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.results.trials import DetectionResult, SignTrial
from watermarking.triggers.image import black_box
from watermarking.triggers.image.detection import score_packets
from watermarking.triggers.image.success import generate_comparisons

_MAX_IMAGE_SIZE = 256
_LOG10_P_TOLERANCE = 2.5
"""Other hardware generates a slightly different image from the same seed."""
_THUMBNAIL_SIZE = (16, 16)
_MAX_THUMBNAIL_DISTANCE = 24
"""The mean absolute difference, out of 255, up to which two thumbnails show the same image."""


def observe_triggers(
    model: DiffusionModel,
    suspect: LazyAdapter,
    packet: Packet,
    result: DetectionResult,
    secret_packets: Sequence[Packet] = (),
) -> ImageResult:
    """Record the best trial's images, except any that resembles a target of `secret_packets`."""
    trial = cast(SignTrial, result.find_best_trial([packet.index]))
    other_packets = [other for other in secret_packets if other.seed != packet.seed]
    secret_probes = list_image_probes(other_packets)

    def encode_unless_secret(image: Image.Image) -> str | None:
        if any(_score_image(probe, image) <= black_box.SUCCESS_LOG10_P for probe in secret_probes):
            return None
        return encode_image(image)

    records = (
        ImageRecord(
            polarity=images.probe.polarity,
            trigger=images.probe.trigger,
            target=encode_image(images.target),
            base=encode_image(images.base),
            added=encode_unless_secret(images.added),
            subtracted=encode_unless_secret(images.subtracted),
        )
        for images in generate_comparisons(model, suspect, packet, trial.scale, trial.modules)
    )
    decoy_scores = score_packets(model, suspect, derive_decoys(packet), trial)
    return ImageResult(
        **trial.model_dump(include={"operation", "score", "modules"}),
        scale=trial.scale,
        log10_p=result.compute_log10_p([packet.index]),
        z=trial.compute_z([packet.index]),
        probes=tuple(records),
        decoys=tuple(round(z, 2) for z in decoy_scores),
    )


def verify_outputs(
    model: DiffusionModel,
    suspect: LazyAdapter,
    packet: Packet,
    claimed: ImageResult,
    measured: ImageResult,
) -> str:
    """Compare the claimed z-score and images with the measured ones, allowing for rounding."""
    is_close = math.isclose(claimed.z, measured.z, rel_tol=0.05, abs_tol=0.2)
    if claimed.z > measured.z and not is_close:
        raise FalseClaimError(f"z is {measured.z:.1f}, and not {claimed.z:.1f} as claimed")
    if _list_triggers(claimed) != _list_triggers(measured):
        raise FalseClaimError("the bundle's triggers are not the packet's")
    distances = []
    probes = list_image_probes([packet])
    for probe, stated, actual in zip(probes, claimed.probes, measured.probes, strict=True):
        if _compute_distance(decode_image(stated.target), decode_image(actual.target)) > 1:
            raise FalseClaimError("the bundle's target images are not the packet's")
        for field in ("base", "added", "subtracted"):
            if None in (pair := (getattr(stated, field), getattr(actual, field))):
                continue
            stated_image, actual_image = map(decode_image, pair)
            gain = _score_image(probe, actual_image) - _score_image(probe, stated_image)
            if gain > _LOG10_P_TOLERANCE:
                raise FalseClaimError("the suspect's images score worse than those in the bundle")
            distances.append(_compute_distance(stated_image, actual_image, _THUMBNAIL_SIZE))
    match_count = sum(distance <= _MAX_THUMBNAIL_DISTANCE for distance in distances)
    summary = f"{match_count} of the {len(distances)} images were reproduced"
    if match_count < len(distances):  # Sampling can diverge on other hardware: not a refutation.
        raise EvidenceError(f"only {summary}. Check with the claimant's --precision and --device")
    return summary


def encode_image(image: Image.Image) -> str:
    """Encode `image` as a base64 PNG of at most _MAX_IMAGE_SIZE pixels in width and height."""
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    thumbnail.save(buffer := BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def decode_image(text: str) -> Image.Image:
    """Decode the output of `encode_image`. Raise FalseClaimError for any other `text`."""
    try:
        image = Image.open(BytesIO(base64.b64decode(text)), formats=["PNG"])
        if max(image.size) > _MAX_IMAGE_SIZE:
            raise ValueError(f"the image has size {image.size}")
        return ImageOps.exif_transpose(image).convert("RGB")
    # Pillow raises SyntaxError for a corrupt chunk or corrupt EXIF data.
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise FalseClaimError("an image in the bundle cannot be decoded") from error


def _score_image(probe: ImageProbe, image: Image.Image) -> float:
    return black_box.compute_image_log10_p(black_box.GeneratedImage(probe, image))


def _list_triggers(result: ImageResult) -> list[tuple[str, str]]:
    return [(probe.polarity, probe.trigger) for probe in result.probes]


def _compute_distance(
    first: Image.Image, second: Image.Image, size: tuple[int, int] | None = None
) -> float:
    """Return the mean absolute difference of two images, after resizing them to any `size`."""
    if first.size != second.size:
        return math.inf
    first_pixels, second_pixels = (
        np.asarray(image.resize(size or image.size, Image.Resampling.BOX), dtype=float)
        for image in (first, second)
    )
    return float(np.abs(first_pixels - second_pixels).mean())
