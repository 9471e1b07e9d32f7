"""Key derivation, commitments and key files."""

import hashlib
import hmac
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from watermarking.errors import KeyFileError
from watermarking.keys.derivation import draw_integers
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key, save_key
from watermarking.keys.packets import list_probes
from watermarking.keys.parts import BaseIdentity, TriggerPart

BASE = BaseIdentity(name="a/b", revision=None, files={"config.json": "11" * 32})
PART = TriggerPart(base=BASE, pool="22" * 32, modules={"q": (4, 8)})
SALT = "ab" * 32
KEY = Key(secret=bytes(range(32)).hex()).with_release(PART, SALT)
UNBOUND_KEY = Key(secret=KEY.secret).with_release(PART, SALT, bound=False)


def derive_probes(key):
    return list_probes(key.derive_packets(key.releases[-1]))


def test_derivation_matches_published_vector():
    bound_seed = KEY.derive_packets(KEY.releases[0])[0].seed
    assert bound_seed.hex() == "43f4445d4ea38814ad7f6577555e31ecd76720b6cf9fb126a23a745eca80c8ef"
    packet = UNBOUND_KEY.derive_packets(UNBOUND_KEY.releases[0])[0]
    assert KEY.public_key == "dcfa908d2dba0325e57b74c067343d93105610b97d2dc9fee3bea960be4817d1"
    assert packet.seed.hex() == "7ef7340e9676e2f928a4a8f4a58a750b5e06b25ea8098201da712cafd8e4e130"
    assert packet.probes[0].trigger == (1023, 370, 3813, 1361)
    assert packet.probes[0].target == (3781, 3502, 2677, 2760)
    assert (
        UNBOUND_KEY.releases[0].commitment
        == "5eb8990c6b77823087503aa44adfa69565b339e7ef0145fd10076a2c18047aab"
    )


def test_targets_match_documented_derivation():
    def compute_hmac(secret, label):
        return hmac.digest(secret, f"loraguard/1/{label}".encode(), "sha256")

    def compute_sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    base = compute_sha256('["loraguard/1/base",{"config.json":"' + "11" * 32 + '"}]')
    binding = compute_sha256(
        f'["loraguard/1/triggers",{{"base":"{base}","kind":"text",'
        f'"modules":{{"q":[4,8]}},"pool":"{"22" * 32}"}}]'
    )
    root = compute_hmac(bytes(range(32)), f"release/1/{SALT}/packet/2")
    seed = compute_hmac(compute_hmac(root, f"seed/{KEY.public_key}"), f"triggers/{binding}")
    stream = hashlib.shake_256(compute_hmac(seed, "target/3")).digest(8)
    expected = tuple(int.from_bytes(stream[start : start + 2]) % 4096 for start in range(0, 8, 2))
    assert KEY.derive_packets(KEY.releases[0])[2].probes[3].target == expected


def test_drawn_integers_are_uniform():
    counts = Counter(draw_integers(b"seed", "label", 4096 * 20, 4096))
    assert chisquare([counts[value] for value in range(4096)]).pvalue > 1e-3


@pytest.mark.parametrize(
    "change",
    [
        {"base": BASE.model_copy(update={"files": {"config.json": "33" * 32}})},
        {"pool": "33" * 32},
        {"modules": {"v": (4, 8)}},
        {"modules": {"q": (8, 4)}},
    ],
)
def test_targets_depend_on_every_trigger_field(change):
    other_key = Key(secret=KEY.secret).with_release(PART.model_copy(update=change), SALT)
    assert not {probe.target for probe in derive_probes(other_key)} & {
        probe.target for probe in derive_probes(KEY)
    }
    assert other_key.releases[0].commitment != KEY.releases[0].commitment


def test_probes_do_not_depend_on_base_name():
    renamed_part = PART.model_copy(update={"base": BASE.model_copy(update={"name": "mirror/b"})})
    assert derive_probes(Key(secret=KEY.secret).with_release(renamed_part, SALT)) == derive_probes(
        KEY
    )


def test_key_copies_derive_different_new_packets():
    keys = [KEY.with_release(PART) for _ in range(2)]
    assert len({key.derive_packets(key.releases[1])[0].seed for key in keys}) == 2


def test_new_release_has_new_probes_and_keeps_old_commitment(tmp_path):
    save_key(KEY, tmp_path / "key")
    save_key(KEY.with_release(PART), tmp_path / "key")
    key = load_key(tmp_path / "key")
    assert key.releases[0] == KEY.releases[0]
    assert not set(derive_probes(key)) & set(derive_probes(KEY))
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("other_key", [Key.generate().with_release(PART).with_release(PART), KEY])
def test_save_key_rejects_overwrite_that_loses_release(tmp_path, other_key):
    save_key(KEY.with_release(PART), tmp_path / "key")
    content = (tmp_path / "key").read_bytes()
    with pytest.raises(KeyFileError, match="will not be overwritten"):
        save_key(other_key, tmp_path / "key")
    assert (tmp_path / "key").read_bytes() == content


@given(
    index=st.integers(0, len(KEY.model_dump_json()) - 1),
    byte=st.integers(0, 255),
    truncate=st.booleans(),
)
def test_corrupted_key_is_rejected_or_equivalent_and_leaks_no_secret(
    tmp_path_factory, index, byte, truncate
):
    data = bytearray(KEY.model_dump_json().encode())
    data[index] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.key"
    path.write_bytes(data[:index] if truncate else data)
    try:
        assert derive_probes(load_key(path)) == derive_probes(KEY)
    except KeyFileError as error:
        assert KEY.secret[8:24] not in str(error)
        assert "\n" not in str(error)


def test_key_with_bom_and_crlf_loads(tmp_path):
    text = json.dumps(json.loads(KEY.model_dump_json()), indent=4).replace("\n", "\r\n")
    (tmp_path / "key").write_bytes(text.encode("utf-8-sig"))
    assert load_key(tmp_path / "key") == KEY


def test_unknown_field_is_reported_as_newer_version(tmp_path):
    (tmp_path / "key").write_text(json.dumps({"format": "loraguard-key", "version": 2, "new": 1}))
    with pytest.raises(KeyFileError, match="version of LoRAGuard"):
        load_key(tmp_path / "key")


def test_repr_omits_secret_seed_and_targets():
    packet = KEY.derive_packets(KEY.releases[0])[0]
    text = repr([KEY, packet, packet.probes])
    assert KEY.secret not in text
    assert repr(packet.seed) not in text
    assert str(packet.probes[0].target) not in text
