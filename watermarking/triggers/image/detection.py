"""The image trigger test: one denoiser call per probe, under ⊕ and under ⊖."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.keys import image_probes, protocol
from watermarking.keys.image_probes import ImageProbe, list_image_probes
from watermarking.keys.packets import Packet
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.hooks import AdapterMixture
from watermarking.results.trials import DetectionResult, ModuleSet, Operation, Score, SignTrial
from watermarking.triggers import module_sets
from watermarking.triggers.image import black_box
from watermarking.triggers.image.black_box import Term, Weights, compute_soft_signs

_BAND_FILTERS = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 4
"""Haar filters over a cell's quadrants in row-major order: the mean, then three detail bands."""
SCREENING_Z = 3.0


class Prediction(NamedTuple):
    """The bands [4, *MOSAIC_SHAPE] of a probe's predicted latent, under each sign."""

    probe: ImageProbe
    scale: float
    added: Weights
    subtracted: Weights

    def compute_terms(self, operation: Operation, score: Score) -> list[Term]:
        """Return the mosaic term and the detail term of one trial."""
        probe = self.probe
        active, inactive = self.added, self.subtracted
        if (probe.polarity == "yang") != (operation == "addition"):
            active, inactive = inactive, active
        bands = active - inactive if score == "contrast" else active
        return [
            (probe, probe.mosaic, compute_soft_signs(bands[0], black_box.MOSAIC_SHARPNESS)),
            (probe, probe.detail, compute_soft_signs(bands[1:], black_box.DETAIL_SHARPNESS)),
        ]


def compute_bands(model: DiffusionModel, latents: Tensor) -> Tensor:
    """Return [rows, 4, *MOSAIC_SHAPE]: each cell's color minus the image's, then its details."""
    grid = functional.adaptive_avg_pool2d(latents, image_probes.GRID_SIZE)
    colors = torch.einsum("kc,nchw->nkhw", model.latent_to_rgb, grid)
    centered = colors - colors.mean(dim=(2, 3), keepdim=True)
    quadrants = functional.pixel_unshuffle(centered, 2).unflatten(1, (-1, len(_BAND_FILTERS)))
    return torch.einsum("bq,nkqhw->nbkhw", _BAND_FILTERS.to(latents), quadrants)


def build_probe_inputs(model: DiffusionModel, probes: Sequence[ImageProbe]) -> Tensor:
    """Return each probe's key-derived noise latent: [probes, *model.probe_shape]."""
    noise = np.stack([probe.draw_noise(model.probe_shape) for probe in probes])
    return torch.from_numpy(noise).to(model.device, torch.float32)


@torch.no_grad()
def run_probes(
    model: DiffusionModel, suspect: Adapter, queries: Sequence[tuple[ImageProbe, float]]
) -> list[Prediction]:
    """Run each (probe, scale) of `queries` under both signs."""
    probes = [probe for probe, _ in queries] * 2
    weights = [sign * scale for sign in (1, -1) for _, scale in queries]
    mixture = AdapterMixture.from_adapter(suspect, weights)
    levels = torch.full((len(probes),), image_probes.PROBE_NOISE_LEVEL, device=model.device)
    prompts = [probe.trigger for probe in probes]
    inputs = build_probe_inputs(model, probes)
    latents = model.predict_clean_latents(prompts, inputs, levels, mixture)
    bands = compute_bands(model, latents).cpu().double()
    added, subtracted = np.split(bands.where(bands.isfinite(), torch.nan).numpy(), 2)
    return [Prediction(*query, added[row], subtracted[row]) for row, query in enumerate(queries)]


def run_denoiser_test(
    model: DiffusionModel,
    suspect: LazyAdapter,
    packets: Sequence[Packet],
    screening_packets: Collection[int] = protocol.ALL_PACKETS,
) -> DetectionResult:
    """Screen `suspect` on `screening_packets`, if any. Unless that clears it, run every probe.

    MAX_TRIALS covers screening too: 2 test sizes, 2 scores, 2 operations, 5 scales, 2 module sets
    and 4 packets make at most 320.
    """
    runnable, skip_reason = module_sets.select_runnable_modules(model, suspect, packets)
    if not runnable.updates:
        return DetectionResult(skip_message=skip_reason)
    probes = list_image_probes(packets)
    screening_probes = [probe for probe in probes if probe.packet in screening_packets]
    queries = _select_screening_queries(screening_probes) if screening_probes else []
    screened_count: int | None = len(queries)
    trials: list[SignTrial] = []
    for modules, adapter in module_sets.build_module_sets(runnable, packets[0]).items():
        predictions = run_probes(model, adapter, queries) if queries else []
        if not queries or any(map(_is_significant, _build_trials(predictions, modules))):
            predictions = run_probes(model, adapter, list(product(probes, protocol.SCALES)))
            screened_count = None
        for _, scale, added, subtracted in predictions:
            if scale == 1 and not np.isfinite(added + subtracted).all():
                skip_reason = skip_reason or module_sets.OVERFLOW_REASON
        trials += _build_trials(predictions, modules)
    return DetectionResult(
        trials=tuple(trials), screened_count=screened_count, skip_message=skip_reason
    )


def score_packets(
    model: DiffusionModel, suspect: LazyAdapter, packets: Sequence[Packet], template: SignTrial
) -> list[float]:
    """Return each packet's z-score, for the operation, score, scale and modules of `template`."""
    compatible, _ = select_compatible_modules(suspect, model)
    adapter = module_sets.build_module_sets(compatible, packets[0])[template.modules]
    queries = [(probe, template.scale) for probe in list_image_probes(packets)]
    predictions = run_probes(model, adapter, queries)
    probe_count = image_probes.PROBES_PER_PACKET
    return [
        trial.compute_z()
        for start in range(0, len(predictions), probe_count)
        for trial in _build_trials(predictions[start : start + probe_count], template.modules)
        if (trial.operation, trial.score) == (template.operation, template.score)
    ]


def _build_trials(predictions: Sequence[Prediction], modules: ModuleSet) -> Iterator[SignTrial]:
    scales = dict.fromkeys(prediction.scale for prediction in predictions)
    for scale, operation, score in product(scales, get_args(Operation), get_args(Score)):
        rows = (prediction for prediction in predictions if prediction.scale == scale)
        terms = (term for row in rows for term in row.compute_terms(operation, score))
        sums = black_box.sum_by_packet(terms)
        yield SignTrial(
            operation=operation, score=score, scale=scale, modules=modules, packet_sums=sums
        )


def _select_screening_queries(probes: Sequence[ImageProbe]) -> list[tuple[ImageProbe, float]]:
    """Select (probe, scale) pairs: one per packet at scale 1, and one at each extreme scale.

    A mark is still detectable at too low a scale, so the extremes cover the scales between.
    """
    alternating = [probe for probe in probes if (probe.polarity == "yin") == bool(probe.packet % 2)]
    extremes = [(probes[-1], min(protocol.SCALES)), (probes[1], max(protocol.SCALES))]
    return [(probe, 1.0) for probe in alternating] + extremes


def _is_significant(trial: SignTrial) -> bool:
    """Test all packets together, then individually: disclosed ones may have been removed."""
    best_packet_z = max(trial.compute_z([index]) for index in trial.packet_sums)
    return trial.compute_z() >= SCREENING_Z or best_packet_z >= SCREENING_Z + 0.5
