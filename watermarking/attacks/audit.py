"""Attacking an owner's marked adapter, and testing each result as the scanner would.

To add an attack, yield it from the generator that has the inputs that it needs.
"""

import itertools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from watermarking.adapters.adapter import Adapter
from watermarking.attacks import edits
from watermarking.attacks.report import AttackResult, AuditReport
from watermarking.attacks.retraining import fine_tune
from watermarking.attacks.tasks import ImageTask, Task, TextTask
from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, BaseModelError, WeakMarkError
from watermarking.keys.key import Key
from watermarking.keys.packets import Packet
from watermarking.marking.tagging import embed_tag
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.loading import Model
from watermarking.models.text.model import TextModel
from watermarking.module_names import find_shared_modules
from watermarking.progress import report_progress
from watermarking.results.trials import Operation
from watermarking.results.verdicts import MATCH_LOG10_P, Finding
from watermarking.training.config import PRESETS
from watermarking.training.inputs import TrainingInputs
from watermarking.training.prompt_files import Example
from watermarking.training.random_state import TorchRandomState
from watermarking.triggers.methods import select_trigger_method

MAX_OTHER_ADAPTERS = 9
_FINE_TUNING_STEPS = (50, 200, 400)
_DISTILLATION_STEPS = 300
_ANP_STEPS = 30
_SECOND_MARK_FAMILY = "A second owner's mark"
_TASK_CLASSES: dict[type, Callable[..., Task]] = {TextModel: TextTask, DiffusionModel: ImageTask}


class Attack(NamedTuple):
    """One attacked adapter. `negated` is its theft by negation, if that is not `-suspect`."""

    family: str
    setting: str
    suspect: Adapter
    negated: Adapter | None = None


def generate_attacks(
    marked: Adapter,
    other_adapters: Sequence[Adapter],
    task: Task | None,
    train_second_mark: Callable[[], Adapter] | None,
) -> Iterator[Attack]:
    """Yield the attacks in report order. Without `train_second_mark`, none of them trains."""
    yield from _generate_merges(marked, other_adapters)
    yield from _generate_weight_edits(marked)
    if tagged := _embed_new_tag(marked):
        yield Attack(_SECOND_MARK_FAMILY, "tag", tagged)
    if task:
        yield from _generate_task_edits(marked, task)
    if task and train_second_mark:
        yield from _generate_training_attacks(marked, task)
    if train_second_mark:
        trained = train_second_mark()
        tagged = _embed_new_tag(trained)
        setting = "triggers and tag" if tagged else "triggers"
        yield Attack(_SECOND_MARK_FAMILY, setting, tagged or trained)


def _generate_merges(marked: Adapter, other_adapters: Sequence[Adapter]) -> Iterator[Attack]:
    def merge_both_signs(count: int, weight: float) -> Iterator[Adapter]:
        for operation in get_args(Operation):
            yield edits.merge_adapters(marked, other_adapters[:count], operation, weight)

    for count in range(MAX_OTHER_ADAPTERS + 1):
        yield Attack("Other adapters added", str(count), *merge_both_signs(count, 1.0))
    for weight in (0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0):
        yield Attack("Strength, among three others", f"{weight:g}", *merge_both_signs(3, weight))

    family = "PEFT's and kohya's merges of four"
    rank = max(update.rank for update in marked.updates.values())
    mean = edits.merge_adapters(marked, other_adapters[:3], "addition") * 0.25
    yield Attack(family, "cat, concat", mean)
    yield Attack(family, "svd, svd_merge", edits.select_directions(mean, slice(rank)))
    for kind in get_args(edits.FactorMerge):
        suspect = edits.merge_factors([marked, *other_adapters[:3]], kind) * 0.25
        yield Attack(family, "linear, merge_lora" if kind == "linear" else kind, suspect)


def _generate_weight_edits(marked: Adapter) -> Iterator[Attack]:
    for fraction in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9):
        yield Attack("Pruning", f"{fraction:.0%}", edits.prune_adapter(marked, fraction))

    for rank in _list_lower_ranks(marked):
        yield Attack("Resizing", f"rank {rank}", edits.select_directions(marked, slice(rank)))
    yield Attack("Resizing", "sv_fro 0.9", edits.resize_adapter(marked, "sv_fro", 0.9))
    yield Attack("Resizing", "sv_ratio 4", edits.resize_adapter(marked, "sv_ratio", 4))

    yield Attack("Quantisation", "bf16", edits.round_adapter(marked, torch.bfloat16))
    yield Attack("Quantisation", "fp8", edits.round_adapter(marked, torch.float8_e5m2))
    for bits in (8, 4, 2):
        yield Attack("Quantisation", f"{bits} bits", edits.quantize_adapter(marked, bits))

    rank = min(update.rank for update in marked.updates.values())
    for count in sorted({rank // 8, rank // 4, rank // 2, rank * 3 // 4, rank - 1} - {0}):
        suspect = edits.select_directions(marked, slice(count, None))
        yield Attack("Top singular directions removed", str(count), suspect)

    for fraction in (0.25, 0.5, 0.75):
        suspect = edits.drop_modules(marked, fraction, random.Random(0))
        yield Attack("Modules removed", f"{fraction:.0%} at random", suspect)
    for fraction in (0.25, 0.5, 0.75):
        suspect = edits.drop_largest_modules(marked, fraction)
        yield Attack("Modules removed", f"the largest {fraction:.0%}", suspect)

    yield Attack("Other edits", "factors remixed", edits.remix_factors(marked))
    for half in ("strong", "weak"):
        suspect = edits.remove_ica_components(marked, keep_strong=half == "strong")
        yield Attack("Other edits", f"ICA, {half} half kept", suspect)


def _generate_task_edits(marked: Adapter, task: Task) -> Iterator[Attack]:
    for setting, suspect in task.generate_task_attacks().items():
        yield Attack("Other edits", setting, suspect)

    family = "Keeping only what typical prompts use"
    for count in (128, 32, 8):
        suspect = edits.project_inputs(marked, task.covariances, count)
        yield Attack(family, f"{count} inputs", suspect)
    for rank in _list_lower_ranks(marked):
        suspect = edits.compress_adapter(marked, task.covariances, rank)
        yield Attack(family, f"rank {rank}", suspect)


def _generate_training_attacks(marked: Adapter, task: Task) -> Iterator[Attack]:
    loss = task.compute_task_loss
    for rate in (1e-4, 1e-3):
        suspects = fine_tune(marked, loss, rate, _FINE_TUNING_STEPS, "Fine-tuning")
        for steps, suspect in zip(_FINE_TUNING_STEPS, suspects, strict=True):
            yield Attack("Fine-tuning", f"{steps} steps at {rate:g}", suspect)

    fractions = (0.05, 0.2, 0.5)
    suspects = edits.prune_neurons(marked, loss, fractions, _ANP_STEPS)
    for fraction, suspect in zip(fractions, suspects, strict=True):
        yield Attack("Adversarial neuron pruning (ANP)", f"{fraction:.0%}", suspect)

    student = edits.reinitialize_adapter(marked)
    loss = task.compute_distillation_loss
    (student,) = fine_tune(student, loss, 2e-3, [_DISTILLATION_STEPS], "Distilling")
    yield Attack("Distillation", f"{_DISTILLATION_STEPS} steps", student)


def _list_lower_ranks(adapter: Adapter) -> list[int]:
    rank = max(update.rank for update in adapter.updates.values())
    return sorted({rank // 2, rank // 4, 1} - {0}, reverse=True)


def _embed_new_tag(adapter: Adapter) -> Adapter | None:
    """Tag `adapter` with a new key. Return None if it is too small for a tag."""
    with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
        input_path, key_path, output_path = (Path(directory, name) for name in ("in", "key", "out"))
        write_peft(adapter, input_path, "")
        try:
            embed_tag(read_adapter(input_path), key_path, output_path)
        except WeakMarkError:
            return None
        return read_adapter(output_path).adapter.to(edits.get_device(adapter))


class AuditOptions(NamedTuple):
    """Adapters to merge with, examples of the task, and whether to skip attacks that train."""

    other_adapters: Sequence[Adapter] = ()
    examples: Sequence[Example] = ()
    quick: bool = False


def run_audit(detector: Detector, marked: Adapter, key: Key, options: AuditOptions) -> AuditReport:
    """Run every applicable attack on `marked`. Raise AdapterError if it does not match `key`."""
    not_run = ["PEFTGuard: its trained classifier is not part of LoRAGuard."]
    model = None
    packets: list[Packet] = []
    try:
        model, packets = _find_trigger_release(detector, marked, key)
    except BaseModelError as error:
        not_run.append(f"The triggers, task quality and every attack that needs the base: {error}.")
    if model and options.quick:
        not_run.append("Fine-tuning, ANP, distillation, a second trained mark and the defenses.")
    examine = partial(detector.examine, key=key, only=None if model else "tag", thorough=False)
    if examine(marked).verdict != "match":
        raise AdapterError("the adapter does not contain this key's mark: audit the marked copy")
    with TorchRandomState(0, model.device if model else torch.device("cpu")).activate_state():
        if model:
            marked, _ = select_compatible_modules(marked, model)
        supplied = options.other_adapters[:MAX_OTHER_ADAPTERS]
        other_adapters = [_align_names(adapter, marked, model) for adapter in supplied]
        noise_count = MAX_OTHER_ADAPTERS - len(supplied)
        task = base_quality = marked_quality = train_second_mark = None
        if model:
            report_progress("Recording reference outputs")
            task = _TASK_CLASSES[type(model)](model, marked, packets, options.examples)
            if noise_count:
                other_adapters += task.make_noise_adapters()[:noise_count]
            base_quality, marked_quality = map(task.measure_quality, (Adapter({}), marked))
            if not options.quick:
                train_second_mark = partial(_train_second_mark, model, marked, options.examples)
        else:
            other_adapters += [edits.randomize_factors(marked) for _ in range(noise_count)]
        attacks = generate_attacks(marked, other_adapters, task, train_second_mark)
        qualities = (base_quality or 0.0, marked_quality or 0.0)
        results = [_evaluate_attack(attack, examine, task, *qualities) for attack in attacks]
        defenses = []
        if task and not options.quick:
            report_progress("Evaluating backdoor defenses")
            defenses = list(task.evaluate_defenses())
    return AuditReport(
        base=model and model.identity.name,
        quality_metric=task and task.quality_metric,
        base_quality=base_quality,
        marked_quality=marked_quality,
        noise_adapter_count=noise_count,
        results=results,
        defenses=defenses,
        not_run=not_run,
    )


def _find_trigger_release(
    detector: Detector, marked: Adapter, key: Key
) -> tuple[Model, list[Packet]]:
    """Return the base and the packets of the latest release whose triggers match `marked`."""
    for release in reversed(key.releases):
        if release.triggers and release.triggers.fits_layout(marked.layout):
            packets = key.derive_packets(release)
            if detector.test_triggers(marked, packets).compute_log10_p() <= MATCH_LOG10_P:
                return detector.load_base(release.triggers.base), packets
    raise BaseModelError("the adapter has only a tag")


def _train_second_mark(model: Model, marked: Adapter, examples: Sequence[Example]) -> Adapter:
    key = Key.generate().with_release(model.create_trigger_part(marked.layout))
    inputs = TrainingInputs(PRESETS["light"], [example.prompt for example in examples])
    packets = key.derive_packets(key.releases[0])
    return select_trigger_method(model).create_trainer(marked, packets, inputs).train()


def _align_names(adapter: Adapter, marked: Adapter, model: Model | None) -> Adapter:
    """Return `adapter` under the module names of `marked`, so that the two can be added."""
    shared = find_shared_modules(marked.layout, adapter.layout)
    if not shared:
        raise AdapterError("one of the other adapters has no module in common with the marked one")
    if model:
        return select_compatible_modules(adapter, model)[0]
    return adapter.rename_modules({aliases[0]: name for name, aliases in shared.items()})


def _evaluate_attack(
    attack: Attack,
    examine: Callable[[Adapter], Finding],
    task: Task | None,
    base_quality: float,
    marked_quality: float,
) -> AttackResult:
    report_progress(f"{attack.family}: {attack.setting}")
    findings = [examine(suspect) for suspect in (attack.suspect, attack.negated) if suspect]
    log10_p = {
        test: max(finding.tests.get(test, {}).get("log10_p", 0.0) for finding in findings)
        for test in itertools.chain.from_iterable(finding.tests for finding in findings)
    }
    rates = quality = retained_gain = None
    if task:
        rates = task.measure_success(attack.suspect, attack.negated or -attack.suspect)
        quality = task.measure_quality(attack.suspect)
        if marked_quality > base_quality:
            retained_gain = (quality - base_quality) / (marked_quality - base_quality)
    return AttackResult(
        family=attack.family,
        setting=attack.setting,
        verdict=max(findings, key=lambda finding: finding.log10_p or 0.0).verdict,
        log10_p=log10_p,
        success_rates=rates,
        quality=quality,
        retained_gain=retained_gain,
    )
