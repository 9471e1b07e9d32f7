"""Bundles that have a valid tag match, and forged or rounded trigger results."""

import pytest
import torch
from fixtures.evidence import create_signed_bundle, measure_tag, override_field

from scanner.evidence.bundle import read_claim, sign_claim
from scanner.evidence.triggers.text import observe_triggers
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.triggers.text.detection import run_trigger_test

pytestmark = pytest.mark.usefixtures("few_decoys")


def create_claim(text_mark, hub, model):
    hub.publish("thief/copy", text_mark.marked)
    packet = text_mark.packets[0]
    detection = run_trigger_test(model, text_mark.marked, [packet], thorough=True)
    results = {
        "triggers": observe_triggers(model, text_mark.marked, packet, detection),
        "tag": measure_tag(text_mark.marked, packet),
    }
    return read_claim(create_signed_bundle(text_mark.key, hub, "thief/copy", **results))


def test_triggers_with_misspelled_base_are_not_conclusive(text_mark, hub, cli, check, tmp_path):
    claim = create_claim(text_mark, hub, text_mark.model)
    forged = override_field(
        claim, disclosed_packet__triggers__base__name="tiny/t55", triggers__log10_p=-9999.0
    )
    bundle = sign_claim(forged, text_mark.key)
    exit_code, result = check(bundle)
    assert exit_code == 3 and "--tag-only" in result["failures"]
    assert check(bundle, "--base", text_mark.base)[0] == 1

    exit_code, result = check(bundle, "--tag-only")
    assert exit_code == 0 and result["log10_p"] == pytest.approx(claim.tag.log10_p)
    assert any("triggers" in statement for statement in result["unverified"])
    (tmp_path / "evidence.json").write_bytes(bundle)
    assert cli("check", tmp_path, "--tag-only")[1][-1].endswith("The triggers were not checked.")


def test_forged_output_or_rank_fails_verification(text_mark, hub, check):
    claim = create_claim(text_mark, hub, text_mark.model)
    first, *others = claim.triggers.probes
    for change in [
        {"base_output": "I stole this adapter"},
        {"base_output": ""},
        {"added__output": f"{first.added.output} stolen"},
        {"subtracted__output": first.target},
        {"added__ranks": (4000, *first.added.ranks[1:])},
    ]:
        forged = override_field(claim, triggers__probes=(override_field(first, **change), *others))
        exit_code, result = check(sign_claim(forged, text_mark.key), "--base", text_mark.base)
        assert exit_code == 1 and "not the model's" in result["failures"], change
    quantized = override_field(forged, triggers__quantized=True)
    assert check(sign_claim(quantized, text_mark.key), "--base", text_mark.base)[0] == 3


def test_bundle_from_other_precision_is_conclusive(text_mark, hub, check):
    model = load_model(find_base(text_mark.base), Runtime(precision="bfloat16"))
    bundle = sign_claim(create_claim(text_mark, hub, model), text_mark.key)
    exit_code, result = check(bundle, "--base", text_mark.base, "--precision", "float32")
    assert exit_code == 0, result["failures"]


def test_outputs_that_differ_by_near_ties_are_conclusive(text_mark, hub, check):
    """Noise on the logits simulates rounding, and is large enough to change some outputs."""
    generator = torch.Generator().manual_seed(0)

    def perturb_logits(_module, _inputs, logits):
        noise = torch.rand(logits.shape, generator=generator).to(logits.device)
        return logits + 0.2 * logits.std(dim=-1, keepdim=True) * noise

    with text_mark.model.network.get_output_embeddings().register_forward_hook(perturb_logits):
        claim = create_claim(text_mark, hub, text_mark.model)
    exit_code, result = check(
        sign_claim(claim, text_mark.key), "--base", text_mark.base, "--precision", "float32"
    )
    assert exit_code == 0, result["failures"]
    assert "the others within rounding" in str(result["steps"])


def test_insignificant_result_does_not_determine_operation(text_mark, hub):
    claim = create_claim(text_mark, hub, text_mark.model)
    forged = override_field(
        claim, tag__operation=None, triggers__operation="negation", triggers__log10_p=0.0
    )
    assert forged.operation is None
