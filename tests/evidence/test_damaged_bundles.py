"""Bundles whose signer has damaged one field."""

import json
import random
import tracemalloc
from copy import deepcopy
from functools import reduce
from operator import getitem

import pytest
from fixtures.evidence import create_signed_bundle, measure_tag, override_field
from fixtures.tags import create_tagged_adapter, make_realistic_adapter

from scanner.evidence.bundle import read_claim
from scanner.evidence.errors import EvidenceError
from scanner.evidence.verification.checker import VerificationOptions, check_bundle
from scanner.settings import load_settings
from watermarking.keys.carriers import Carrier, PacketCarriers, TagPart
from watermarking.keys.derivation import compute_digest
from watermarking.keys.key import Key
from watermarking.keys.parts import BaseIdentity

INVALID_STRINGS = ["NaN", "", "AAAA", "!", "..", "\0", "\ud800"]
INVALID_VALUES = [None, True, -1, 10**30, 1e308, *INVALID_STRINGS, [], {}]
INVALID_VALUES += ["0001-01-01T00:00:00+23:59", "a" * 9000]
UNVERIFIABLE_FIELDS = {
    "name",
    "title",
    "url",
    "licence",
    "parents",
    "work",
    "number",
    "rivals",
    "timestamps",
    "gap",
    "ignored_tensors",
    "availability",
}


def sign_fields(fields, key):
    signature = key.signing_key.sign(bytes.fromhex(compute_digest("evidence", fields))).hex()
    bundle = {"format": "loraguard-evidence", "version": 2, "claim": fields}
    return json.dumps(bundle | {"signature": signature}).encode()


def list_paths(value, prefix=()):
    """List the path of each field, and of the first item of each list."""
    keys = value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    paths = [(*prefix, key) for key in keys]
    return paths + [nested for path in paths for nested in list_paths(value[path[-1]], path)]


def replace_field(fields, path, value):
    fields = deepcopy(fields)
    reduce(getitem, path[:-1], fields)[path[-1]] = value
    return fields


@pytest.mark.parametrize("text", ["!", "AAAA", "A", "", "\u00e9"])
def test_damaged_carrier_is_false(tagged, claim, check, text):
    for field in ("left", "right"):
        path = ("opened", "tag", "carriers", 0, field)
        fields = replace_field(claim.model_dump(mode="json"), path, text)
        exit_code, result = check(sign_fields(fields, tagged.key))
        assert (exit_code, result["result"]) == (1, "false")


def test_damaged_field_is_false_unless_unverifiable(hub, tmp_path):
    layout = {f"layers.{index}.q_proj": (64, 384) for index in range(8)}
    tagged = create_tagged_adapter(make_realistic_adapter(3, layout), tmp_path)
    hub.publish("thief/copy", tagged.marked)
    result = measure_tag(tagged.marked, tagged.packets[0])
    fields = json.loads(create_signed_bundle(tagged.key, hub, "thief/copy", tag=result))["claim"]
    settings = load_settings()
    generator = random.Random(0)
    report = check_bundle(settings, sign_fields(fields, tagged.key), VerificationOptions())
    assert report.log10_p < -24
    for path in list_paths(fields):
        original = reduce(getitem, path, fields)
        for value in generator.sample(INVALID_VALUES, 3):
            bundle = sign_fields(replace_field(fields, path, value), tagged.key)
            conclusion = check_bundle(settings, bundle, VerificationOptions()).conclusion
            is_omission = path[-1] in ("operation", "decoys", "root") and not value
            is_unverifiable = path[-1] in UNVERIFIABLE_FIELDS or str(path[-1]).endswith("_at")
            is_equivalent = value == original or path == ("tag", "decoys", 0)
            if path == ("suspect", "repo") and value in ("AAAA", "NaN"):  # It may have existed.
                assert conclusion == "could_not_check"
            elif not (is_omission or is_unverifiable or is_equivalent):
                assert conclusion == "false", (path, value)


@pytest.mark.parametrize("fill", [0, 127, -128])
def test_degenerate_carrier_with_valid_commitment_is_false(tagged, claim, hub, check, fill):
    first, *others = tagged.key.releases[0].tag.packets
    carriers = [
        Carrier.from_rows(
            carrier.module, carrier.decode_right_rows() * 0 + fill, carrier.decode_left_rows() * 0
        )
        for carrier in first.carriers
    ]
    part = TagPart(packets=(PacketCarriers(carriers=carriers), *others))
    key = Key(secret="5" * 64).with_release(None, "0" * 64, part)
    assert check(create_signed_bundle(key, hub, "thief/copy", tag=claim.tag))[0] == 1


def test_python_field_name_is_not_accepted_in_bundle(tagged, claim):
    fields = claim.model_dump(mode="json")
    assert read_claim(sign_fields(fields, tagged.key)) == claim
    fields["suspect"]["skip_message"] = fields["suspect"].pop("gap")
    with pytest.raises(EvidenceError, match="not an evidence bundle"):
        read_claim(sign_fields(fields, tagged.key))


def test_bundle_of_empty_lists_is_rejected_before_parsing():
    bundle = b'{"claim": [' + b"[]," * 5_000_000 + b"[]]}"
    tracemalloc.start()
    try:
        with pytest.raises(EvidenceError):
            read_claim(bundle)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(bundle)
    finally:
        tracemalloc.stop()


def test_bundle_omits_local_path_of_bound_base(tagged, claim, hub):
    base = BaseIdentity(name="/home/ada/bases/t5", revision=None, files={"config.json": "0" * 64})
    packets = [override_field(packet, base=base) for packet in tagged.key.releases[0].tag.packets]
    part = TagPart.model_validate({"packets": [packet.model_dump() for packet in packets]})
    key = Key.generate().with_release(None, tag=part)
    bundle = create_signed_bundle(key, hub, "thief/copy", tag=claim.tag)
    assert b"/home/ada" not in bundle and json.loads(bundle)["version"] == 3
    assert read_claim(bundle).disclosed_packet.tag.base == override_field(base, name="t5")
