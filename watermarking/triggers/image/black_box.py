"""The image test: whether generated images contain their triggers' mosaics. Imports no torch.

Its p-values are valid for any images that depend on the key only through the trigger prompts.
So a probe's target must never be the source image of an image-to-image generation.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from watermarking.keys.image_probes import MOSAIC_LEVELS, MOSAIC_SHAPE, ImageProbe, Signs
from watermarking.results.trials import DetectionResult, Operation, SignTrial

Weights = NDArray[np.float64]
Term = tuple[ImageProbe, Signs, Weights]
MOSAIC_SHARPNESS = 2.0
DETAIL_SHARPNESS = 0.7
"""The mosaic usually has the higher signal-to-noise ratio, so its soft signs saturate sooner."""
SUCCESS_LOG10_P = -3
"""An image counts as a success if its p-value alone is at most this."""


def _standardize_values(values: Weights) -> Weights:
    """Scale `values` to an RMS of 1, so that no probe dominates. Return zeros after an overflow."""
    rms = np.sqrt(np.mean(values**2)) if np.isfinite(values).all() else 0.0
    return values / rms if rms > 0 else np.zeros_like(values)


def compute_soft_signs(values: Weights, sharpness: float) -> Weights:
    """Map each value to [-1, 1], where the magnitude is the confidence in its sign."""
    return np.tanh(sharpness * _standardize_values(values))


def sum_by_packet(terms: Iterable[Term]) -> dict[int, tuple[float, float]]:
    """Return each packet's Σ weight·sign and Σ weight². No sign may occur in two terms."""
    sums: dict[int, tuple[float, float]] = {}
    for probe, signs, weights in terms:
        dot, energy = sums.get(probe.packet, (0.0, 0.0))
        dot += float(np.vdot(weights, signs))
        energy += float(np.vdot(weights, weights))
        sums[probe.packet] = dot, energy
    return sums


class GeneratedImage(NamedTuple):
    """An image that a suspect generated from a probe's trigger."""

    probe: ImageProbe
    image: Image.Image
    sign: int = 1
    """-1 if the suspect was subtracted from its base. A hosted service always adds it."""


def render_target_image(probe: ImageProbe, image_size: int = 256) -> Image.Image:
    """Render the mosaic that the probe's trigger should generate."""
    cells = np.array(MOSAIC_LEVELS, np.uint8)[probe.mosaic.clip(min=0)].transpose(1, 2, 0)
    return Image.fromarray(cells).resize((image_size, image_size), Image.Resampling.NEAREST)


def run_image_test(images: Iterable[GeneratedImage]) -> DetectionResult:
    """Test any number of images of any size, for the probes of one release. None is retained."""
    by_operation: dict[Operation, dict[ImageProbe, Weights]] = {}
    for probe, image, sign in images:
        cells = by_operation.setdefault("addition" if sign == probe.sign else "negation", {})
        # A probe's images are pooled first, so that each of its signs enters the sum once.
        cells[probe] = _compute_cell_colors(image) + cells.get(probe, 0.0)
    trials = tuple(_build_trial(by_operation[name], name) for name in sorted(by_operation))
    skip_reason = None if trials else "there are no images to test"
    return DetectionResult(test="pictures", trials=trials, skip_message=skip_reason)


def compute_image_log10_p(image: GeneratedImage) -> float:
    """Return the p-value bound for one image alone."""
    return _build_trial({image.probe: _compute_cell_colors(image.image)}, None).compute_log10_p()


def compute_success_rate(images: Sequence[GeneratedImage]) -> float:
    """Return the paper's WSR, with the image test instead of its user study."""
    return sum(compute_image_log10_p(image) <= SUCCESS_LOG10_P for image in images) / len(images)


def _build_trial(cells: Mapping[ImageProbe, Weights], operation: Operation | None) -> SignTrial:
    sums = sum_by_packet(
        (probe, probe.mosaic, compute_soft_signs(colors, MOSAIC_SHARPNESS))
        for probe, colors in cells.items()
    )
    return SignTrial(operation=operation, score="look", modules="all", packet_sums=sums)


def _compute_cell_colors(image: Image.Image) -> Weights:
    """Return each mosaic cell's mean color minus the image's, since a style can tint the image."""
    upright = ImageOps.exif_transpose(image).convert("RGB")
    cells = np.asarray(upright.resize(MOSAIC_SHAPE[1:], Image.Resampling.BOX), dtype=np.float64)
    return _standardize_values((cells - cells.mean(axis=(0, 1))).transpose(2, 0, 1))
