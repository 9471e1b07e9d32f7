"""The text trigger test."""

import json
import math

import pytest
import torch
from fixtures.bases import FAMILIES, make_random_adapter

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.errors import BaseModelError
from watermarking.keys.key import Key
from watermarking.models.runtime import BasePolicy
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P
from watermarking.triggers.text.detection import ProbeLogits, run_trigger_test


def make_packets(model, index):
    part = model.create_trigger_part(model.get_attention_layout())
    key = Key(secret=f"{index:064x}").with_release(part, salt="0" * 64)
    return key.derive_packets(key.releases[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_unmarked_ranks_are_no_better_than_uniform(tiny_model, family):
    model = tiny_model(family)
    unmarked_adapters = [
        make_random_adapter(model.get_attention_layout(), size=size) for size in (0, 0.1, 30)
    ]
    results = [
        run_trigger_test(model, unmarked_adapters[index % 3], make_packets(model, index))
        for index in range(60)
    ]
    assert min(result.compute_log10_p() for result in results) > -3
    # Each trial's 64 surprisals have a mean of at most 1 and a deviation of about 1.
    totals = [sum(result.trials[0].packet_sums.values()) for result in results]
    assert sum(totals) / (60 * 64) == pytest.approx(1, abs=4 / math.sqrt(60 * 64))


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_ties_and_nans_count_against_a_match(tiny_model, value):
    probes = make_packets(tiny_model("t5"), 0)[0].probes
    logits = torch.full((4, 4, 4096), value)
    assert all(
        total.sum() == 0 for *_, total in ProbeLogits(probes, logits, logits).compute_surprisals()
    )


def test_overflow_has_a_skip_reason(tiny_model):
    model = tiny_model("gpt2")
    overflowing = make_random_adapter(model.get_attention_layout(), size=1e25)
    assert "overflow" in run_trigger_test(model, overflowing, make_packets(model, 0)).skip_message


def test_different_base_is_rejected(tiny_model):
    with pytest.raises(BaseModelError, match="not the key's"):
        run_trigger_test(tiny_model("gpt2"), Adapter({}), make_packets(tiny_model("chat"), 0))


def test_unavailable_base_leaves_the_suspect_untested(tiny_model, tmp_path):
    model = tiny_model("t5")
    key = Key.generate().with_release(model.create_trigger_part(model.get_attention_layout()))
    detector = Detector(policy=BasePolicy(locations={model.identity.name: str(tmp_path)}))
    finding = detector.examine(make_random_adapter(model.get_attention_layout()), key)
    assert finding.verdict == "untested"
    assert "cannot get the base" in finding.reason


@pytest.mark.parametrize("weight", [0.1, 0.3, 1, 3, 10, -0.1, -1, -10])
def test_mark_is_detected_at_common_scales(demo, demo_model, weight):
    result = run_trigger_test(demo_model, demo.marked * weight, demo.packets)
    assert all(result.compute_log10_p([packet]) <= CONCLUSIVE_LOG10_P for packet in range(4))
    assert result.find_best_trial().operation == ("addition" if weight > 0 else "negation")


def test_output_head_noise_does_not_mask_the_mark(demo, demo_model):
    head_noise = make_random_adapter({"lm_head": demo_model.layout["lm_head"]}, rank=1, size=30)
    result = run_trigger_test(demo_model, demo.marked + head_noise, demo.packets)
    assert result.find_best_trial().modules == "key"
    assert result.compute_log10_p() < -100


def test_incompatible_module_does_not_mask_the_mark(demo, demo_model):
    incompatible = Adapter({"no.such.module": LowRank(torch.ones(1, 2), torch.ones(2, 1))})
    result = run_trigger_test(demo_model, demo.marked + incompatible, demo.packets)
    assert result.compute_log10_p() < -100
    assert "no.such.module" in result.skip_message


def test_unrelated_key_does_not_match(demo, demo_model):
    assert (
        run_trigger_test(demo_model, demo.marked, make_packets(demo_model, 1)).compute_log10_p()
        > -6
    )


def test_base_that_reads_its_targets_does_not_match(tiny_model, monkeypatch):
    model = tiny_model("gpt2")
    compute_logits = model.compute_logits

    def compute_leaky_logits(rows, mixture, **options):
        """Boost each target that is in the input, as non-causal attention could."""
        logits = compute_logits(rows, mixture, **options)
        for index, row in enumerate(rows):
            for position, token in enumerate(row.answer[:-1]):
                logits[index, position, model.pool.token_ids.index(token)] += 100
        return logits

    monkeypatch.setattr(model, "compute_logits", compute_leaky_logits)
    unmarked = make_random_adapter(model.get_attention_layout())
    assert run_trigger_test(model, unmarked, make_packets(model, 0)).compute_log10_p() > -3


def test_noise_in_an_inactive_module_does_not_mask_the_mark(demo, demo_model, tmp_path):
    module = "decoder.block.1.layer.1.EncDecAttention.v"
    write_peft(
        demo.marked + make_random_adapter({module: demo_model.layout[module]}, size=1e3),
        tmp_path,
        "x",
    )
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"exclude_modules": [module]}))
    assert (
        run_trigger_test(demo_model, read_adapter(tmp_path).adapter, demo.packets).compute_log10_p()
        < -50
    )


def test_copy_with_a_module_prefix_matches(demo, demo_model):
    wrapped = demo.marked.rename_modules(
        {name: f"transformer.{name}" for name in demo.marked.updates}
    )
    assert demo.packets[0].triggers.fits_layout(wrapped.layout)
    assert run_trigger_test(demo_model, wrapped, demo.packets).compute_log10_p() < -100
