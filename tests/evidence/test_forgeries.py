"""Bundles from a claimant who crafts a key to accuse an innocent adapter."""

import shutil

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.evidence import create_signed_bundle, measure_tag, override_field
from fixtures.tags import LAYOUT, make_realistic_adapter
from safetensors.torch import load_file, save_file

from scanner.evidence.triggers.text import observe_triggers
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.key import Key
from watermarking.keys.packets import Packet, derive_bound_seed, list_probes
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.triggers.text.detection import run_probes, run_trigger_test
from watermarking.weights.screening import run_weight_tests

REROLL_COUNT = 2000
MODULES = list(LAYOUT)
INNOCENT = make_realistic_adapter(5)
UNRELATED_ROWS = {
    module: update.down for module, update in make_realistic_adapter(6).updates.items()
}
FORGER = Key(secret="11" * 32)


def create_carrier(module, right=None, left=None):
    left_vectors, _, right_vectors = INNOCENT.updates[module].compute_svd()

    def quantize_rows(rows):
        return (127 * rows / rows.abs().amax(1, keepdim=True)).round().to(torch.int8).numpy()

    right = right_vectors if right is None else right
    left = left_vectors.T if left is None else left
    return Carrier.from_rows(module, quantize_rows(right), quantize_rows(left))


def create_key(*carriers, salt="00" * 32):
    others = [PacketCarriers(carriers=(create_carrier(module),)) for module in MODULES[-3:]]
    part = TagPart(packets=(PacketCarriers(carriers=carriers), *others))
    return FORGER.with_release(None, salt, part)


def derive_first_packet(key):
    return key.derive_packets(key.releases[0])[0]


def reroll_packets(part, tag):
    """Derive packet 0 of many releases that differ only in their salt."""
    release = create_key(create_carrier(MODULES[0])).releases[0]
    public_key = FORGER.public_key
    salts = [f"{index:064x}" for index in range(REROLL_COUNT)]
    roots = (FORGER.derive_packet_root(override_field(release, salt=salt), 0) for salt in salts)
    return salts, [Packet(0, derive_bound_seed(root, public_key), part, tag) for root in roots]


def overstate_result(result):
    return override_field(result, log10_p=-100.0)


def test_best_of_rerolled_tags_is_no_match(hub, check):
    hub.publish("good/one", INNOCENT)
    carrier = create_carrier(MODULES[0], UNRELATED_ROWS[MODULES[0]])
    salts, packets = reroll_packets(None, PacketCarriers(carriers=(carrier,)))
    results = run_weight_tests(INNOCENT, [[packet] for packet in packets])
    z_scores = [result.find_best_trial().compute_z() for result in results]
    key = create_key(carrier, salt=salts[z_scores.index(max(z_scores))])
    result = measure_tag(INNOCENT, derive_first_packet(key))
    assert 3 < result.z < 6
    for claimed in (result, overstate_result(result)):
        assert check(create_signed_bundle(key, hub, "good/one", tag=claimed))[0] == 1


def test_best_of_rerolled_triggers_is_no_match(few_decoys, text_mark, hub, check):
    hub.publish("good/one", text_mark.innocent)
    model = text_mark.model
    part = text_mark.key.releases[0].triggers
    salts, packets = reroll_packets(part, None)
    totals = []
    for start in range(0, REROLL_COUNT, 25):
        (scores,) = run_probes(
            model, text_mark.innocent, list_probes(packets[start : start + 25]), [1.0]
        )
        totals += (-scores.compute_ranks("addition", "contrast").log()).view(25, -1).sum(1).tolist()
    key = FORGER.with_release(part, salts[totals.index(max(totals))])
    packet = derive_first_packet(key)
    detection = run_trigger_test(model, text_mark.innocent, [packet], thorough=True)
    assert -7 < detection.find_best_trial().compute_log10_p() < -2.5
    result = observe_triggers(model, text_mark.innocent, packet, detection)
    for claimed in (result, overstate_result(result)):
        bundle = create_signed_bundle(key, hub, "good/one", triggers=claimed)
        assert check(bundle, "--base", text_mark.base)[0] == 1


def forge_right_rows(signs, compute_score):
    """Subtract the signs from the innocent adapter's rows."""
    rows = {
        module: INNOCENT.updates[module].compute_svd()[2] - 0.004 * torch.from_numpy(signs[module])
        for module in MODULES[:4]
    }
    return [create_carrier(module, right) for module, right in rows.items()]


def forge_left_rows(signs, compute_score):
    """Select combinations of the innocent adapter's rows that correlate with the signs."""
    carriers = []
    for module in MODULES[:44]:
        left, values, right = INNOCENT.updates[module].compute_svd()
        correlated_rows = (torch.from_numpy(signs[module]).float() @ right.T / values) @ left.T
        carriers.append(create_carrier(module, UNRELATED_ROWS[module], correlated_rows))
    return carriers


def forge_module_names(signs, compute_score):
    """Assign to each module the carrier that scores best under its signs."""
    return [
        max(
            (create_carrier(module, UNRELATED_ROWS[other]) for other in MODULES[:6]),
            key=compute_score,
        )
        for module in MODULES[:44]
    ]


def forge_module_subset(signs, compute_score):
    carriers = (create_carrier(module, UNRELATED_ROWS[module]) for module in MODULES[:44])
    return [carrier for carrier in carriers if compute_score(carrier) > 0.5]


@pytest.mark.parametrize(
    "forge_carriers", [forge_right_rows, forge_left_rows, forge_module_names, forge_module_subset]
)
def test_carriers_chosen_for_known_signs_are_false(hub, check, monkeypatch, forge_carriers):
    hub.publish("good/one", INNOCENT)
    known_packet = derive_first_packet(create_key(*map(create_carrier, MODULES[:44])))
    signs = {
        carrier.module: known_packet.draw_tag_signs(carrier)
        for carrier in known_packet.tag.carriers
    }

    def create_packet(*carriers):
        # Another seed, or the scorer would cache the patched signs as the real packet's.
        return Packet(0, bytes(32), None, PacketCarriers(carriers=carriers))

    def compute_score(carrier):
        return run_weight_tests(INNOCENT, [[create_packet(carrier)]])[0].trials[0].compute_z()

    with monkeypatch.context() as patch:
        patch.setattr(Packet, "draw_tag_signs", lambda _, carrier: signs[carrier.module])
        carriers = forge_carriers(signs, compute_score)
        forged = override_field(measure_tag(INNOCENT, create_packet(*carriers)), decoys=())
    assert forged.z > 3, "it would gain if the carriers were not hashed into the signs"
    exit_code, result = check(
        create_signed_bundle(create_key(*carriers), hub, "good/one", tag=forged)
    )
    assert exit_code == 1 and result["log10_p"] is None


def test_base_edited_to_fit_targets_is_rejected(few_decoys, tiny_model, hub, check, tmp_path):
    model = tiny_model("gpt2")
    part = model.create_trigger_part(model.get_attention_layout())
    innocent = make_random_adapter(part.modules)
    hub.publish("good/one", innocent)
    key = FORGER.with_release(part)
    packet = derive_first_packet(key)
    states = []
    head = model.network.get_output_embeddings()
    with head.register_forward_hook(lambda _, inputs, __: states.append(inputs[0])):
        run_probes(model, innocent, packet.probes, [1.0])
    active_states = [
        states[0][index + 4 if probe.polarity == "yin" else index]
        for index, probe in enumerate(packet.probes)
    ]
    targets = [token for probe in packet.probes for token in model.pool.to_tokens(probe.target)]
    edited = shutil.copytree(model.identity.name, tmp_path / "edited")
    tensors = load_file(edited / "model.safetensors")
    tensors["lm_head.weight"][targets] = 10 * torch.cat(active_states)
    save_file(tensors, edited / "model.safetensors", {"format": "pt"})

    edited_model = load_model(find_base(str(edited)))
    true_identity = edited_model.identity
    edited_model.identity = model.identity
    detection = run_trigger_test(edited_model, innocent, [packet], thorough=True)
    forged = observe_triggers(edited_model, innocent, packet, detection)
    assert forged.log10_p < -24, "it would work if the base were not hashed"

    bundle = create_signed_bundle(key, hub, "good/one", triggers=forged)
    exit_code, result = check(bundle, "--base", edited)
    assert exit_code == 3 and "model.safetensors differs" in result["failures"]
    assert check(bundle, "--base", model.identity.name)[0] == 1
    rehashed = FORGER.with_release(override_field(part, base=true_identity), key.releases[0].salt)
    bundle = create_signed_bundle(rehashed, hub, "good/one", triggers=forged)
    assert check(bundle, "--base", edited)[0] == 1
