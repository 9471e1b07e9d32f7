"""A claimant who resamples one packet's signs at a time, and sums the four scores."""

import json

import numpy as np
import pytest
import torch

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.detection.detector import Detector
from watermarking.errors import KeyFileError
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.key import Key
from watermarking.keys.keyfile import parse_key

INPUT_SIZE, OUTPUT_SIZE = 128, 32
MODULES = [f"layers.{index}.q_proj" for index in range(4)]
GENERATOR = torch.Generator().manual_seed(0)
UPDATE = LowRank(
    torch.randn(1, INPUT_SIZE, generator=GENERATOR),
    torch.randn(OUTPUT_SIZE, 1, generator=GENERATOR),
)
UNMARKED = Adapter(dict.fromkeys(MODULES, UPDATE))
NONCES = (128166, 169327, 13105, 10950)
"""For each packet, the first nonce that gives z > 4.15 on UNMARKED. The search takes seconds."""


def create_carrier(index, nonce):
    """Create a carrier whose left row is `nonce`, which changes the signs but not the span view."""
    right = np.ones((1, INPUT_SIZE), np.int8)
    left = np.frombuffer(nonce.to_bytes(OUTPUT_SIZE), np.int8)[None]
    return Carrier.from_rows(MODULES[index], right, left)


def create_key(tag):
    return Key(secret="0" * 64).with_release(None, "0" * 64, tag)


def create_unlinked_tag(nonces):
    carriers = (create_carrier(index, nonce) for index, nonce in enumerate(nonces))
    return TagPart(packets=[PacketCarriers(carriers=[carrier]) for carrier in carriers])


def create_marked_copy(key, z_score):
    """Create an adapter in which each packet's signs score about `z_score`."""
    updates = {}
    for packet in key.derive_packets(key.releases[0]):
        (carrier,) = packet.tag.carriers
        signs = torch.from_numpy(packet.draw_tag_signs(carrier)).float()
        noise = UPDATE.down - (UPDATE.down * signs).mean() * signs
        cosine = z_score / INPUT_SIZE**0.5
        down = 9 + cosine * signs + (1 - cosine**2) ** 0.5 * noise / noise.std()
        updates[carrier.module] = LowRank(down, UPDATE.up)
    return Adapter(updates)


def test_separately_resampled_packets_give_no_match():
    finding = Detector().examine(UNMARKED, create_key(create_unlinked_tag(NONCES)))
    assert finding.log10_p < -12
    assert finding.verdict == "lead"
    assert "does not link its packets" in finding.reason


@pytest.mark.parametrize(
    ("is_linked", "z_score", "expected"),
    [(True, 6, "match"), (False, 6, "lead"), (False, 10, "match")],
)
def test_packets_are_summed_for_a_match_only_if_linked(is_linked, z_score, expected):
    tag = create_unlinked_tag([1] * 4)
    if is_linked:
        tag = TagPart.link_carriers(packet.carriers for packet in tag.packets)
    key = create_key(tag)
    assert Detector().examine(create_marked_copy(key, z_score), key).verdict == expected


@pytest.mark.parametrize("stale_count", [1, 4])
def test_links_that_do_not_match_the_carriers_count_as_absent(stale_count):
    tag = TagPart.link_carriers([create_carrier(index, 1)] for index in range(4))
    packets = [
        PacketCarriers(carriers=[create_carrier(index, 2)], links=packet.links)
        for index, packet in enumerate(tag.packets[:stale_count])
    ]
    key = create_key(TagPart(packets=(*packets, *tag.packets[stale_count:])))
    assert Detector().examine(create_marked_copy(key, 6), key).verdict == "lead"


def test_changing_one_packet_redraws_the_signs_of_all():
    def draw_signs(last_nonce):
        groups = (
            [create_carrier(index, nonce)] for index, nonce in enumerate((1, 1, 1, last_nonce))
        )
        key = create_key(TagPart.link_carriers(groups))
        packets = key.derive_packets(key.releases[0])
        return [packet.draw_tag_signs(packet.tag.carriers[0]) for packet in packets]

    for before, after in zip(draw_signs(1), draw_signs(2), strict=True):
        assert abs((before * after).mean()) < 0.35


def test_embed_links_the_packets_and_the_commitment_covers_the_links(tagged):
    packets = tagged.key.releases[0].tag.packets
    assert {packet.links for packet in packets} == {
        tuple(packet.carriers_digest for packet in packets)
    }
    fields = tagged.key.model_dump(mode="json")
    del fields["releases"][0]["tag"]["packets"][0]["links"]
    with pytest.raises(KeyFileError, match="does not agree with its commitment"):
        parse_key(json.dumps(fields).encode(), "key")
