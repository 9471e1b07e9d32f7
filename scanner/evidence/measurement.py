"""Measuring a suspect with one packet, for an export and for its verification alike."""

import math
from importlib import import_module
from operator import sub
from statistics import fmean
from types import ModuleType
from typing import cast

from scanner.evidence.errors import FalseClaimError
from scanner.evidence.results import AnyTriggerResult, ClaimedResult, TagResult, derive_decoys
from watermarking.adapters.adapter import LazyAdapter
from watermarking.detection.detector import Detector
from watermarking.keys.packets import Packet
from watermarking.module_names import pair_modules
from watermarking.results.trials import DetectionResult, SignTrial
from watermarking.weights.screening import run_weight_tests
from watermarking.weights.tag.scoring import run_tag_tests

_TAG_RELATIVE_TOLERANCE = 0.01
"""The fraction by which a tag result on other hardware may differ."""
_MAX_DECOY_ERROR = 3.0
_MAX_MEAN_DECOY_ERROR = 0.5


def load_trigger_module(packet: Packet) -> ModuleType:
    """Import the module for the triggers of `packet` on demand, since a tag needs no model code."""
    return import_module(f"scanner.evidence.triggers.{packet.triggers.kind}")


def observe_tag(suspect: LazyAdapter, packet: Packet, result: DetectionResult) -> TagResult:
    """Record the best tag trial of `packet` in `result`, and repeat it under the decoy keys."""
    indexes = [packet.index]
    trial = cast(SignTrial, result.find_best_trial(indexes))
    carriers = packet.tag.by_module_key if packet.tag else {}
    paired_carriers = [carriers[module] for module in pair_modules(carriers, suspect.layout)]
    decoys = [[decoy] for decoy in derive_decoys(packet)]
    return TagResult(
        operation=result.infer_operation(indexes),
        view=trial.score,
        z=trial.compute_z(indexes),
        log10_p=result.compute_log10_p(indexes),
        module_count=len(paired_carriers),
        sign_count=sum(carrier.row_count * carrier.shape[1] for carrier in paired_carriers),
        decoys=tuple(
            round(cast(SignTrial, decoy_trial).compute_z(), 2)
            for decoy_result in run_tag_tests(suspect, decoys, skip_estimate=True)
            for decoy_trial in decoy_result.trials
            if (decoy_trial.score, decoy_trial.operation) == (trial.score, trial.operation)
        ),
    )


def verify_tag(suspect: LazyAdapter, packet: Packet, claimed: TagResult) -> TagResult:
    """Measure the tag of `packet`. Raise FalseClaimError unless it matches `claimed`."""
    (result,) = run_weight_tests(suspect, [[packet]])
    measured = observe_tag(suspect, packet, _filter_trials(result, score=claimed.view))
    measured = measured.model_copy(update={"operation": result.infer_operation()})
    measured.validate_decoys()
    for field in ("log10_p", "z"):
        stated, actual = getattr(claimed, field), getattr(measured, field)
        if not math.isclose(stated, actual, rel_tol=_TAG_RELATIVE_TOLERANCE, abs_tol=0.1):
            raise FalseClaimError(f"{field} is {actual:.1f}, and not {stated:.1f} as claimed")
    if claimed.operation not in (None, measured.operation):
        raise FalseClaimError(f"the tag does not show {claimed.operation}, as claimed")
    if (claimed.module_count, claimed.sign_count) != (measured.module_count, measured.sign_count):
        raise FalseClaimError("the module count or the sign count is not as claimed")
    _compare_decoys(claimed, measured)
    return measured


def verify_triggers(
    detector: Detector, suspect: LazyAdapter, packet: Packet, claimed: AnyTriggerResult
) -> tuple[AnyTriggerResult, str]:
    """Measure the triggers of `packet`, and return the result and a summary of its outputs.

    `detector` hashes each file of the base model, loads no other, and rejects one too large.
    """
    parameters = claimed.model_dump(include={"operation", "score", "scale", "modules"})
    result = _filter_trials(detector.test_triggers(suspect, [packet], thorough=True), **parameters)
    model = detector.load_base(packet.triggers.base)
    if model.create_trigger_part({}).kind != claimed.kind:
        raise FalseClaimError(f"the base model is not for {claimed.kind} triggers, as claimed")
    module = load_trigger_module(packet)
    measured = module.observe_triggers(model, suspect, packet, result)
    measured.validate_decoys()
    if claimed.log10_p < measured.log10_p - measured.log10_p_tolerance:
        raise FalseClaimError(
            f"log10_p is {measured.log10_p:.1f}, and not {claimed.log10_p:.1f} as claimed"
        )
    _compare_decoys(claimed, measured)
    return measured, module.verify_outputs(model, suspect, packet, claimed, measured)


def _filter_trials(result: DetectionResult, **fields: object) -> DetectionResult:
    """Keep the trials with the claimed `fields`, by JSON name. The protocol must run one."""
    if not result.trials:
        raise FalseClaimError(f"the test does not apply to this file: {result.skip_message}")
    trials = tuple(trial for trial in result.trials if fields.items() <= trial.model_dump().items())
    if not trials:
        raise FalseClaimError("the protocol has no trial with the claimed parameters")
    return result.model_copy(update={"trials": trials})


def _compare_decoys(claimed: ClaimedResult, measured: ClaimedResult) -> None:
    errors = [abs(difference) for difference in map(sub, claimed.decoys, measured.decoys)]
    if claimed.decoys and (
        len(claimed.decoys) != len(measured.decoys)
        or max(errors) > _MAX_DECOY_ERROR
        or fmean(errors) > _MAX_MEAN_DECOY_ERROR
    ):
        raise FalseClaimError("the decoy keys do not score as claimed")
