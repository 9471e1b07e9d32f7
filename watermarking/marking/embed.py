"""Adding triggers with a loaded base. Nothing is saved unless the written file passes its test."""

import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import copy_with_tensors, rewrite_adapter
from watermarking.errors import AdapterError, SkipReason, WeakMarkError, get_skip_reason
from watermarking.files import StrPath
from watermarking.keys.key import Key, Release
from watermarking.keys.keyfile import load_key, save_key
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned, require_compatible, stage_release
from watermarking.marking.tagging import TagEmbedResult, write_tagged
from watermarking.models.compatibility import map_module_names, select_compatible_modules
from watermarking.models.loading import Model
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P
from watermarking.training.random_state import TorchRandomState
from watermarking.triggers.interface import Divergence, SuccessRates
from watermarking.triggers.methods import select_trigger_method

_MARK_RANK = 8


@dataclass(frozen=True)
class EmbedResult:
    """The release of a trigger mark, and the measurements of the written file."""

    release: Release
    log10_p: float
    weakest_packet_log10_p: float
    success_rates: SuccessRates
    divergence: Divergence
    """From the unmarked adapter, on held-out prompts."""
    step_count: int
    tag: TagEmbedResult | None
    tag_skip_reason: SkipReason | None
    """Why a requested tag could not be added."""
    has_ignored_tensors: bool
    """Whether other tensors, such as a classifier head, were copied without being run."""


def embed(
    model: Model,
    original: AdapterFile | StrPath,
    key_path: StrPath,
    out: StrPath,
    job: Job,
    *,
    tag: bool = True,
) -> EmbedResult:
    """Train a new release of the key into `original`, at the same rank, and write it to `out`."""
    original = original if isinstance(original, AdapterFile) else read_owned(original)
    return add_triggers(model, original, None, key_path, out, job, tag=tag)


def train_mark(model: Model, key_path: StrPath, output: StrPath, job: Job) -> EmbedResult:
    """Train a standalone mark (the paper's equation 6), to add to any adapter of the base."""
    return add_triggers(model, None, None, key_path, output, job)


def create_blank_adapter(model: Model) -> Adapter:
    """Create an adapter with a zero update, initialized as in PEFT."""
    layout = model.get_attention_layout()
    updates = {name: LowRank.create_zero(shape, _MARK_RANK) for name, shape in layout.items()}
    return Adapter(updates).to(model.device)


def add_triggers(
    model: Model,
    original: AdapterFile | None,
    mark_file: AdapterFile | None,
    key_path: StrPath,
    output: StrPath,
    job: Job,
    *,
    tag: bool = True,
) -> EmbedResult:
    """Mark `original`, or else a blank adapter, by training a new release or adding `mark_file`.

    Adding a mark (equation 10) increases the rank. Its release is reused, so the tag is a new one.
    """
    method = select_trigger_method(model)
    seed = secrets.randbits(63) if job.config.seed is None else job.config.seed
    with TorchRandomState(
        seed, model.device
    ).activate_state():  # The caller's state is not advanced.
        adapter = require_compatible(original, model) if original else create_blank_adapter(model)
        mark = require_compatible(mark_file, model) if mark_file else None
        mark_release = _find_mark_release(model, mark, load_key(key_path)) if mark else None
        with stage_release(original, Path(output), Path(key_path)) as (stored_key, path):
            key = stored_key
            if not mark:
                key = key.with_release(model.create_trigger_part(adapter.layout))
            packets = key.derive_packets(mark_release or key.releases[-1])
            method.run_test(adapter, packets)  # If it cannot run, fail before the training.
            trainer = method.create_trainer(adapter, packets, job)
            marked = adapter + mark if mark else trainer.train()

            tag_result = tag_skip_reason = None
            if original:
                key, tag_result, tag_skip_reason = _write_copy(
                    model, original, marked, path, key, stored_key if tag else None
                )
            else:
                write_peft(marked, path.parent, model.identity.name, method.peft_task_type)

            release = mark_release or key.releases[-1]
            packets = key.derive_packets(release)
            written, _ = select_compatible_modules(read_adapter(path), model)
            result = method.run_test(written, packets)
            _require_conclusive(result, trainer.step_count)
            if key is not stored_key:
                save_key(key, Path(key_path))
        # These measurements decide nothing, so the output is saved first.
        return EmbedResult(
            release,
            result.compute_log10_p(),
            result.compute_weakest_packet_log10_p(),
            method.measure_success(written, packets),
            trainer.measure_divergence(written),
            trainer.step_count,
            tag_result,
            tag_skip_reason,
            has_ignored_tensors=bool(original and original.ignored),
        )


def _write_copy(
    model: Model, original: AdapterFile, marked: Adapter, path: Path, key: Key, tag_key: Key | None
) -> tuple[Key, TagEmbedResult | None, SkipReason | None]:
    """Write `marked` in the format of `original`, and return the key to save.

    With `tag_key`, the stored key, try to add a tag. It joins the new release of `key`, if any.
    """
    skip_reason = None
    with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
        untagged_path = Path(directory, path.name)
        rewrite_adapter(original, _restore_names(marked, original, model), untagged_path)
        untagged = read_adapter(untagged_path)
        if tag_key:
            latest = key.releases[-1]
            triggers, salt = (None, None) if key is tag_key else (latest.triggers, latest.salt)
            try:
                key, tag_result = write_tagged(
                    untagged, tag_key, path, triggers, salt, original.adapter, model.identity
                )
                return key, tag_result, None
            except WeakMarkError as error:
                skip_reason = get_skip_reason(error)
        copy_with_tensors(untagged, (), path)
    return key, None, skip_reason


def _require_conclusive(result: DetectionResult, step_count: int) -> None:
    log10_p = result.compute_weakest_packet_log10_p()
    if log10_p > CONCLUSIVE_LOG10_P or result.find_best_trial().operation != "addition":
        advice = "Allow more steps" if step_count else "Train it in place instead"
        raise WeakMarkError(
            f"the mark is too weak for evidence: its weakest packet gives log10 p = "
            f"{log10_p:.1f}, and needs {CONCLUSIVE_LOG10_P}. Nothing was written. {advice}"
        )


def _restore_names(marked: Adapter, original: AdapterFile, model: Model) -> Adapter:
    """Return `marked` on the CPU, with its modules named as in `original`."""
    file_names = {path: name for name, path in map_module_names(model, original.layout).items()}
    model_path, file_name = next(iter(file_names.items()))
    prefix = model_path.removesuffix(file_name)
    names = {path: file_names.get(path, path.removeprefix(prefix)) for path in marked.updates}
    return marked.rename_modules(names).to("cpu")


def _find_mark_release(model: Model, mark: Adapter, key: Key) -> Release:
    """Return the latest release of `key` on this base whose triggers `mark` contains."""
    method = select_trigger_method(model)
    for release in reversed(key.releases):
        if release.triggers and release.triggers.base.fingerprint == model.identity.fingerprint:
            result = method.run_test(mark, key.derive_packets(release))
            if result.compute_log10_p() <= CONCLUSIVE_LOG10_P:
                return release
    raise AdapterError("the mark was not trained with this key on this base")
