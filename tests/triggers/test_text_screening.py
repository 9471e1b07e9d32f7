"""Batched screening of text suspects."""

import pytest
import torch
from fixtures.bases import FAMILIES, FLOAT32_RUNTIME, make_random_adapter

from watermarking.detection.detector import Detector
from watermarking.dialects.reading import read_adapter
from watermarking.keys import protocol
from watermarking.keys.key import Key
from watermarking.models.hooks import AdapterMixture, apply_stacked_adapters
from watermarking.models.text.model import TokenizedExample
from watermarking.triggers.requests import TriggerTestRequest
from watermarking.triggers.text.screening import ScreeningSchedule, order_probes, screen_suspects


@pytest.mark.parametrize("family", FAMILIES)
def test_stacked_adapters_equal_separate_runs(tiny_model, family):
    model = tiny_model(family)
    layout = {name: shape for name, shape in model.layout.items() if model.can_stack([name])}
    names = list(layout)
    adapters = [
        make_random_adapter(
            {name: layout[name] for name in names[seed % 2 :: 1 + seed // 2]}, seed, rank
        )
        for seed, rank in enumerate([2, 2, 7, 2, 2])
    ]
    rows = [TokenizedExample((5, 6, 7), (8, 9)), TokenizedExample((11, 12), (13, 14))]
    weights = [0.7, -2.0]
    separate = torch.cat(
        [
            model.compute_logits(rows, AdapterMixture.from_adapter(adapter, weights))
            for adapter in adapters
        ]
    )
    with apply_stacked_adapters(model.modules, adapters, torch.tensor([weights] * 5)):
        stacked = model.compute_logits(rows * 5, AdapterMixture([], torch.zeros(10, 0)))
    torch.testing.assert_close(stacked, separate, atol=2e-4, rtol=1e-4)


def test_probe_order_alternates_polarity_without_repeats(tiny_mark):
    order = order_probes(tiny_mark.packets)
    assert [probe.polarity for _, probe in order[:2]] == ["yang", "yin"]
    assert len({probe for _, probe in order}) == 16


@pytest.mark.parametrize("mode", ["single_scale", "all_scales"])
def test_screening_clears_unmarked_adapters_and_no_copy(tiny_mark, tiny_model, mode):
    model = tiny_model("t5")
    part = tiny_mark.packets[0].triggers
    other_key = Key.generate().with_release(part)
    unmarked_adapters = [
        make_random_adapter(part.modules, seed, 2 + seed % 3) for seed in range(1, 40)
    ]
    copies = [tiny_mark.marked, -tiny_mark.marked]
    if mode == "all_scales":
        copies.append(tiny_mark.marked * 0.1)
    requests = [
        TriggerTestRequest(suspect, packets, mode)
        for suspect in (*copies, *unmarked_adapters)
        for packets in (tiny_mark.packets, other_key.derive_packets(other_key.releases[0]))
    ]
    cleared = screen_suspects(model, requests)
    assert cleared.keys().isdisjoint(requests[: 2 * len(copies) : 2])
    assert len(requests) - len(cleared) < len(copies) + 12
    results = Detector(FLOAT32_RUNTIME).run_requests(part.base, requests)
    matched = [index for index, result in enumerate(results) if result.compute_log10_p() <= -12]
    assert matched == list(range(0, 2 * len(copies), 2))


def test_screening_omits_disclosed_packets_and_keeps_skip_reason(tiny_mark, monkeypatch):
    # An unreachable threshold makes screening clear the suspect under any key.
    schedule = ScreeningSchedule((1.0,), ((4, -99.0), (6, -99.0)))
    monkeypatch.setattr("watermarking.triggers.text.screening.SINGLE_SCALE", schedule)
    suspect = tiny_mark.original + make_random_adapter({"missing_module": (2, 2)})
    request = TriggerTestRequest(suspect, tiny_mark.packets, "single_scale", frozenset({2}))
    (result,) = Detector(FLOAT32_RUNTIME).run_requests(
        tiny_mark.packets[0].triggers.base, [request]
    )
    assert "missing_module is not in it" in result.skip_message
    assert result.screened_count == 4
    assert {index for index, total in result.trials[0].packet_sums.items() if total} == {2}


def test_word_pool_mismatch_skips_only_its_request(tiny_mark):
    part = tiny_mark.packets[0].triggers
    other_key = Key.generate().with_release(part.model_copy(update={"pool": "0" * 64}))
    packet_lists = (other_key.derive_packets(other_key.releases[0]), tiny_mark.packets)
    requests = [
        TriggerTestRequest(tiny_mark.marked, packets, "single_scale") for packets in packet_lists
    ]
    mismatched, matched = Detector(FLOAT32_RUNTIME).run_requests(part.base, requests)
    assert "not the key's" in mismatched.skip_message and matched.compute_log10_p() <= -12


def test_unloadable_suspect_skips_only_its_request(tiny_mark, monkeypatch):
    oversized = read_adapter(tiny_mark.directory / "marked")
    monkeypatch.setattr("watermarking.dialects.adapter_file.MAX_LOADED_BYTES", 1)
    requests = [
        TriggerTestRequest(suspect, tiny_mark.packets, "single_scale")
        for suspect in (oversized, tiny_mark.marked)
    ]
    skipped, matched = Detector(FLOAT32_RUNTIME).run_requests(
        tiny_mark.packets[0].triggers.base, requests
    )
    assert "over the limit" in skipped.skip_message and matched.compute_log10_p() <= -12


def test_thorough_request_runs_every_scale(tiny_mark):
    request = TriggerTestRequest(tiny_mark.original, tiny_mark.packets, thorough=True)
    (result,) = Detector(FLOAT32_RUNTIME).run_requests(
        tiny_mark.packets[0].triggers.base, [request]
    )
    assert {trial.scale for trial in result.trials} == set(protocol.SCALES)
