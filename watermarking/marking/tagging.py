"""Adding a weight tag to an adapter file, without loading a base model."""

import os
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from huggingface_hub import HfApi

from watermarking.adapters.adapter import Adapter
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import copy_with_tensors
from watermarking.errors import BaseModelError, WeakMarkError
from watermarking.files import StrPath
from watermarking.keys.key import Key, Release
from watermarking.keys.keyfile import save_key
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.marking.owner import check_output, get_declared_base, read_owned, stage_release
from watermarking.models.base_identity import BaseUnreachableError, identify_base
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P
from watermarking.weights.tag.embedding import generate_tagged_tensors, plan_tag
from watermarking.weights.tag.scoring import run_tag_tests

_SAMPLE_SIZE = 2
"""Modules per packet to test first. If they are conclusive, more would only lower p."""


@dataclass(frozen=True)
class TagEmbedResult:
    """The release of a tag, and the measurements of the written file."""

    release: Release
    module_count: int
    weakest_packet_log10_p: float
    unbound_reason: str | None = None
    """Why `embed_tag` could bind no base to the tag."""


def embed_tag(
    original: AdapterFile | StrPath,
    key_path: StrPath,
    out: StrPath,
    base: BaseIdentity | StrPath | None = None,
    *,
    api: HfApi | None = None,
) -> TagEmbedResult:
    """Add a tag-only release to the key, and write the tagged copy to `out`.

    The tag is bound to `base`: a Hub id, a directory or a checkpoint file, and by default the one
    in the adapter's config.
    """
    original = original if isinstance(original, AdapterFile) else read_owned(original)
    check_output(original, Path(out), Path(key_path))
    identity, unbound_reason = resolve_base(original, base, api)
    with stage_release(original, Path(out), Path(key_path)) as (key, weights_path):
        key, result = write_tagged(original, key, weights_path, base=identity)
        save_key(key, Path(key_path))
    return replace(result, unbound_reason=unbound_reason)


def resolve_base(
    original: AdapterFile, base: BaseIdentity | StrPath | None, api: HfApi | None
) -> tuple[BaseIdentity | None, str | None]:
    """Return the base to bind, or else the reason why the tag stays unbound.

    Raise BaseModelError if an explicit `base` does not exist or is not a model. A config often
    names a directory on the training machine, so its base never fails the marking.
    """
    if isinstance(base, BaseIdentity):
        return base, None
    try:
        name = get_declared_base(original) if base is None else os.fspath(base)
        return identify_base(name, api), None
    except BaseModelError as error:
        if base is not None and not isinstance(error, BaseUnreachableError):
            raise
        return None, str(error)


def write_tagged(
    untagged: AdapterFile,
    key: Key,
    output_path: Path,
    triggers: TriggerPart | None = None,
    salt: str | None = None,
    unmarked: Adapter | None = None,
    base: BaseIdentity | None = None,
) -> tuple[Key, TagEmbedResult]:
    """Write a tagged copy to `output_path`, and return `key` with the new release.

    `triggers` and `salt` are those that were trained into `unmarked` to give `untagged`.
    """
    part, gains = plan_tag(untagged, unmarked)
    key = key.with_release(triggers, salt, part.with_base(base))
    packets = key.derive_packets(key.releases[-1])
    copy_with_tensors(untagged, generate_tagged_tensors(untagged, gains, packets), output_path)
    written = read_adapter(output_path)
    groups = (packet.carriers[:_SAMPLE_SIZE] for packet in part.packets)
    for sample in ([carrier.module for carrier in chain.from_iterable(groups)], None):
        (result,) = run_tag_tests(written, [packets], sample)
        log10_p = result.compute_weakest_packet_log10_p()
        if log10_p <= CONCLUSIVE_LOG10_P:
            return key, TagEmbedResult(key.releases[-1], len(gains), log10_p)
    raise WeakMarkError(
        f"{untagged.path.name} is too small or too coarsely stored for a tag: its weakest "
        f"packet gives log10 p = {log10_p:.1f}, and needs {CONCLUSIVE_LOG10_P}"
    )
