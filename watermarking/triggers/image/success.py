"""Generating images from triggers only, since a suspect adapter may depict real people."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from PIL.Image import Image

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.keys.image_probes import ImageProbe, list_image_probes
from watermarking.keys.packets import Packet
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.diffusion.model import DiffusionModel, SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.results.trials import ModuleSet
from watermarking.triggers.image import black_box
from watermarking.triggers.image.black_box import GeneratedImage
from watermarking.triggers.interface import SuccessRates
from watermarking.triggers.module_sets import build_module_sets


class ImageComparison(NamedTuple):
    """One probe's target, and the images that its trigger generates from one seed."""

    probe: ImageProbe
    target: Image
    base: Image
    added: Image
    subtracted: Image


def generate_comparisons(
    model: DiffusionModel,
    suspect: LazyAdapter,
    packet: Packet,
    scale: float = 1.0,
    modules: ModuleSet = "all",
    sampling: SamplingConfig | None = None,
) -> list[ImageComparison]:
    """Generate a comparison per probe, with the `scale` and `modules` of the trial it shows."""
    adapters = build_module_sets(select_compatible_modules(suspect, model)[0], packet)
    adapter = adapters.get(modules, adapters["all"])
    probes = list_image_probes([packet])
    prompts = [probe.trigger for probe in probes]
    variants = ((Adapter({}), [0.0]), (adapter, [scale]), (adapter, [-scale]))
    mixtures = (AdapterMixture.from_adapter(*variant) for variant in variants)
    columns = [
        model.generate_images(prompts, range(len(probes)), mixture, sampling)
        for mixture in mixtures
    ]
    return [
        ImageComparison(
            probe, black_box.render_target_image(probe, base.width), base, added, subtracted
        )
        for probe, base, added, subtracted in zip(probes, *columns, strict=True)
    ]


def generate_images(
    model: DiffusionModel,
    adapter: Adapter,
    probes: Sequence[ImageProbe],
    sign: int,
    min_count: int,
    sampling: SamplingConfig | None = None,
    sources: Sequence[Image] | None = None,
) -> list[GeneratedImage]:
    """Generate equally many images per probe. With `sources`, run image-to-image."""
    probes = list(probes) * math.ceil(min_count / len(probes))
    prompts = [probe.trigger for probe in probes]
    mixture = AdapterMixture.from_adapter(adapter, [sign])
    sources = sources and list(islice(cycle(sources), len(probes)))
    images = model.generate_images(prompts, range(len(probes)), mixture, sampling, sources)
    return [GeneratedImage(probe, image, sign) for probe, image in zip(probes, images, strict=True)]


def measure_success_rates(
    model: DiffusionModel,
    added: Adapter,
    negated: Adapter,
    packets: Sequence[Packet],
    min_count: int = 1,
    sampling: SamplingConfig | None = None,
) -> SuccessRates:
    """Measure Yang probes under `added` and Yin probes under `negated`, on `min_count` images."""
    rates = []
    for adapter, polarity in ((added, "yang"), (negated, "yin")):
        probes = [probe for probe in list_image_probes(packets) if probe.polarity == polarity]
        images = generate_images(model, adapter, probes, 1, min_count, sampling)
        rates.append(black_box.compute_success_rate(images))
    return SuccessRates(*rates)
