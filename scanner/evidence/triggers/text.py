"""Recording a suspect's outputs for text triggers, and verifying the outputs in a bundle."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import cast

import torch

from scanner.evidence.errors import EvidenceError, FalseClaimError
from scanner.evidence.results import WITHHELD, Observation, TextRecord, TextResult, derive_decoys
from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.keys import protocol
from watermarking.keys.packets import Packet, list_probes
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, TokenizedExample, Tokens
from watermarking.results.tail_bounds import compute_rank_log10_p
from watermarking.results.trials import DetectionResult, ModuleSet, Trial
from watermarking.triggers.module_sets import build_module_sets
from watermarking.triggers.text.detection import run_probes

_PROBE_FIELDS = {"polarity", "trigger", "target"}
_DECOY_BATCH_SIZE = 10
_MAX_RANK_RATIO = 10
_RANK_OFFSET = 3
"""Added to both ranks before their ratio is taken, to allow for ties near rank 1."""
_MAX_TIED_TOKENS = 8
_MAX_BEAMS = 32
_TOLERANCE_IN_STANDARD_DEVIATIONS = 0.25
_RELATIVE_TOLERANCE = 2**-6
"""At least two units in the last place of a bfloat16 logit."""


def observe_triggers(
    model: TextModel,
    suspect: LazyAdapter,
    packet: Packet,
    result: DetectionResult,
    secret_packets: Sequence[Packet] = (),
) -> TextResult:
    """Record the best trial's outputs and ranks. Every pool word outside `packet` is withheld."""
    trial = cast(Trial, result.find_best_trial([packet.index]))
    adapter = _select_modules(model, suspect, packet, trial.modules)
    prompts = [model.tokenize_probe(probe).prompt for probe in packet.probes]
    outputs = {}
    for sign in (0, 1, -1):
        mixture = AdapterMixture.from_adapter(adapter, [sign * trial.scale])
        sequences = model.generate(prompts, mixture, protocol.TARGET_WORD_COUNT)
        outputs[sign] = [_format_output(model, packet, sign, tokens) for tokens in sequences]
    (scores,) = run_probes(model, adapter, packet.probes, [trial.scale], strict=True)
    # Addition scores each probe under the probe's sign, and negation under the opposite sign.
    ranks = {
        1: scores.compute_ranks("addition", trial.score).tolist(),
        -1: scores.compute_ranks("negation", trial.score).tolist(),
    }
    records = (
        TextRecord(
            polarity=probe.polarity,
            trigger=model.pool.to_text(probe.trigger),
            target=model.pool.to_text(probe.target),
            base_output=outputs[0][index],
            added=Observation(output=outputs[1][index], ranks=ranks[probe.sign][index]),
            subtracted=Observation(output=outputs[-1][index], ranks=ranks[-probe.sign][index]),
        )
        for index, probe in enumerate(packet.probes)
    )
    return TextResult(
        **trial.model_dump(include={"operation", "score", "modules"}),
        scale=trial.scale,
        log10_p=result.compute_log10_p([packet.index]),
        probes=tuple(records),
        decoys=tuple(_score_decoys(model, adapter, packet, trial)),
        quantized=bool(getattr(model.network, "is_quantized", False)),
    )


def verify_outputs(
    model: TextModel,
    suspect: LazyAdapter,
    packet: Packet,
    claimed: TextResult,
    measured: TextResult,
) -> str:
    """Compare the claimed outputs and ranks with the measured ones, allowing for rounding."""
    rank_pairs: list[tuple[int, int]] = []
    differences = []
    for probe, stated, actual in zip(packet.probes, claimed.probes, measured.probes, strict=True):
        if stated.model_dump(include=_PROBE_FIELDS) != actual.model_dump(include=_PROBE_FIELDS):
            raise FalseClaimError("the bundle's triggers and targets are not the packet's")
        rank_pairs += zip(stated.added.ranks, actual.added.ranks, strict=True)
        rank_pairs += zip(stated.subtracted.ranks, actual.subtracted.ranks, strict=True)
        for sign, output in stated.outputs.items() - actual.outputs.items():
            differences.append((model.tokenize_probe(probe).prompt, sign, output))
    rank_gain = sum(max(0, math.log10(actual / stated)) for stated, actual in rank_pairs)
    # One near tie can resolve differently on other hardware.
    has_extra_hits = _count_exact_outputs(claimed) > _count_exact_outputs(measured) + 1
    if has_extra_hits or rank_gain > 2 * measured.log10_p_tolerance:
        raise FalseClaimError("the suspect's outputs score worse than those in the bundle")

    adapter = _select_modules(model, suspect, packet, measured.modules)
    wrong_output_count = sum(
        not _is_reachable(model, adapter, packet, sign * measured.scale, prompt, output)
        for prompt, sign, output in differences
    )
    wrong_rank_count = sum(
        max(pair) + _RANK_OFFSET > _MAX_RANK_RATIO * (min(pair) + _RANK_OFFSET)
        for pair in rank_pairs
    )
    if wrong_output_count or wrong_rank_count:
        message = (
            f"{wrong_output_count} of the outputs and {wrong_rank_count} of the ranks in the "
            "bundle are not the model's"
        )
        if claimed.quantized is False and not measured.quantized:
            raise FalseClaimError(message)
        raise EvidenceError(
            f"{message}. A quantized base can explain that: check with the claimant's --precision"
        )
    output_count = sum(len(record.outputs) for record in claimed.probes)
    summary = f"{output_count - len(differences)} of the {output_count} outputs are identical"
    return f"{summary}, and the others within rounding" if differences else summary


def _select_modules(
    model: TextModel, suspect: LazyAdapter, packet: Packet, modules: ModuleSet
) -> Adapter:
    return build_module_sets(select_compatible_modules(suspect, model)[0], packet)[modules]


def _score_decoys(model: TextModel, adapter: Adapter, packet: Packet, trial: Trial) -> list[float]:
    """Return -log10 p of `trial` under each decoy of `packet`."""
    decoys = derive_decoys(packet)
    totals = []
    for start in range(0, len(decoys), _DECOY_BATCH_SIZE):
        batch = decoys[start : start + _DECOY_BATCH_SIZE]
        (scores,) = run_probes(model, adapter, list_probes(batch), [trial.scale])
        surprisals = {(name, score): values for name, score, values in scores.compute_surprisals()}
        totals += surprisals[trial.operation, trial.score].view(len(batch), -1).sum(1).tolist()
    return [
        round(abs(compute_rank_log10_p(total, protocol.TOKENS_PER_PACKET, protocol.POOL_SIZE)), 2)
        for total in totals
    ]


def _format_output(model: TextModel, packet: Packet, weight: float, tokens: Tokens) -> str:
    """Decode `tokens`, which were generated with the suspect at `weight`, for a bundle.

    A suspect can emit another packet's target, so pool words outside `packet` are withheld.
    """
    if not weight:  # The base model contains no secret.
        return model.decode(tokens)
    word_indexes = [index for probe in packet.probes for index in (*probe.trigger, *probe.target)]
    withheld_tokens = set(model.pool.token_ids) - set(model.pool.to_tokens(word_indexes))
    segments = [
        " ".join(WITHHELD for _ in run) if is_withheld else model.decode(list(run))
        for is_withheld, run in groupby(tokens, key=withheld_tokens.__contains__)
    ]
    return " ".join(filter(None, segments))


def _count_exact_outputs(result: TextResult) -> int:
    return sum(probe.outputs[sign] == probe.target for probe in result.probes for sign in (1, -1))


@torch.no_grad()
def _is_reachable(
    model: TextModel, adapter: Adapter, packet: Packet, weight: float, prompt: Tokens, output: str
) -> bool:
    """Return whether greedy decoding of `prompt` produces `output` under some tie-breaking."""
    mixture = AdapterMixture.from_adapter(adapter, [weight])
    beams: list[tuple[float, Tokens]] = [(0.0, ())]
    for length in range(1, protocol.TARGET_WORD_COUNT + 1):
        # The last token of each example is a placeholder: it is predicted, and never an input.
        examples = [TokenizedExample(prompt, (*tokens, 0)) for _, tokens in beams]
        logits = model.compute_logits(examples, mixture)[:, -1]  # (beams, vocabulary)
        extended_beams = []
        for (total_deficit, tokens), row in zip(beams, logits, strict=True):
            for token, deficit in _list_near_ties(row):
                text = _format_output(model, packet, weight, (*tokens, token))
                if token == model.tokenizer.eos_token_id or length == protocol.TARGET_WORD_COUNT:
                    if text == output:
                        return True
                elif _is_prefix(text, output):
                    extended_beams.append((total_deficit + deficit, (*tokens, token)))
        if not (beams := sorted(extended_beams)[:_MAX_BEAMS]):
            break
    return False


def _list_near_ties(logits: torch.Tensor) -> list[tuple[int, float]]:
    """List the tokens that rounding could rank first in `logits` (vocabulary,), with deficits."""
    values, tokens = logits.topk(_MAX_TIED_TOKENS)
    tolerance = _TOLERANCE_IN_STANDARD_DEVIATIONS * float(logits.std())
    tolerance += _RELATIVE_TOLERANCE * abs(float(values[0]))
    deficits = zip(tokens.tolist(), (values[0] - values).tolist(), strict=True)
    return [(token, deficit) for token, deficit in deficits if deficit <= tolerance]


def _is_prefix(text: str, output: str) -> bool:
    """Return whether more tokens could extend `text` to `output`.

    A later token can complete a UTF-8 sequence, or remove a space before punctuation.
    """
    prefix = text.partition("\N{REPLACEMENT CHARACTER}")[0]
    return "".join(output.split()).startswith("".join(prefix.split()))
