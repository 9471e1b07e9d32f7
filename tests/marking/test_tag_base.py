"""A tag's signs depend on the file hashes of its base."""

import hashlib
import json
import shlex
import shutil
import time

import pytest
import torch
from fixtures.bases import FAST_TRAINING_CONFIG, make_random_adapter
from fixtures.tags import LAYOUT, make_realistic_adapter
from huggingface_hub import HfApi
from safetensors.torch import save_file
from starlette.responses import JSONResponse, PlainTextResponse

from watermarking.dialects.peft.writer import write_peft
from watermarking.errors import BaseModelError, KeyFileError
from watermarking.keys.carriers import TagPart
from watermarking.keys.copies import strip_carriers, strip_local_paths
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key, parse_key
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.marking.embed import add_triggers
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag
from watermarking.models.base_identity import find_tag_base, identify_base
from watermarking.models.basefiles import find_base

BASE = BaseIdentity(name="/home/ann/base", revision=None, files={"model.safetensors": "a" * 64})
OTHER_BASE = BASE.model_copy(update={"files": {"model.safetensors": "b" * 64}})
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def write_base(directory):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text('{"model_type": "llama"}')
    (directory / "README.md").write_text("Not part of the identity.")
    weight_map = {f"{index}.weight": shard for index, shard in enumerate(SHARDS)}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for name, shard in weight_map.items():
        save_file({name: torch.ones(2, 2)}, directory / shard)
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.iterdir()
        if path.name != "README.md"
    }


def create_key(tag, triggers=None):
    return Key(secret="1" * 64).with_release(triggers, "0" * 64, tag)


def draw_first_signs(key):
    packet = key.derive_packets(key.releases[0])[0]
    return packet.draw_tag_signs(packet.tag.carriers[0]).astype(float)


@pytest.fixture
def run_embed(hub, cli, tmp_path, monkeypatch):
    """Run `embed --weights-only` on an adapter whose config names `declared_base`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LORAGUARD_BASE_HUB", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))

    def run(declared_base, *options):
        write_peft(
            make_realistic_adapter(0, dict([*LAYOUT.items()][:8])),
            tmp_path / "original",
            declared_base,
        )
        return cli("embed", "original", "--key", "key", "--out", "out", "--weights-only", *options)

    return run


def test_signs_depend_on_base_hashes_and_not_on_base_name(tagged):
    tag = tagged.key.releases[0].tag
    renamed_base = BASE.model_copy(update={"name": "some/repo", "revision": "c" * 40})
    unbound, bound, other, renamed = (
        draw_first_signs(create_key(tag.with_base(base)))
        for base in (None, BASE, OTHER_BASE, renamed_base)
    )
    assert (bound == renamed).all()
    assert abs((bound * other).mean()) < 0.1
    assert abs((bound * unbound).mean()) < 0.1


@pytest.mark.parametrize(("base", "forged"), [(None, BASE), (BASE, OTHER_BASE), (BASE, None)])
def test_base_cannot_be_added_replaced_or_removed_after_release(tagged, base, forged):
    tag = tagged.key.releases[0].tag
    fields = create_key(tag.with_base(base)).model_dump(mode="json")
    fields["releases"][0]["tag"] = tag.with_base(forged).model_dump(mode="json")
    with pytest.raises(KeyFileError, match="does not agree with its commitment"):
        parse_key(json.dumps(fields).encode(), "key")


def test_packets_with_different_bases_are_rejected(tagged):
    first, second = (tagged.key.releases[0].tag.with_base(base) for base in (BASE, OTHER_BASE))
    with pytest.raises(ValueError, match="different bases"):
        TagPart(packets=(first.packets[0], *second.packets[1:]))


def test_key_has_version_2_only_if_it_has_a_base_or_links(tagged):
    tag = tagged.key.releases[0].tag
    triggers = TriggerPart(base=BASE, pool="0" * 64, modules=LAYOUT)
    bound = create_key(tag.with_base(BASE), triggers)
    unlinked = TagPart(packets=[{"carriers": packet.carriers} for packet in tag.packets])
    keys = (create_key(unlinked), create_key(tag), bound, strip_carriers(bound))
    assert [json.loads(key.model_dump_json())["version"] for key in keys] == [1, 2, 2, 1]
    assert [parse_key(key.model_dump_json().encode(), "key") for key in keys] == [*keys]
    assert '"base"' not in keys[0].model_dump_json()


@pytest.mark.parametrize("name", ["/home/ann/base", r"C:\Users\ann\base", "../ann/base"])
def test_shared_key_contains_no_local_path_and_keeps_its_commitment(tagged, name):
    base = BASE.model_copy(update={"name": name})
    key = create_key(tagged.key.releases[0].tag.with_base(base))
    (release,) = strip_local_paths(key).releases
    assert {packet.base.name for packet in release.tag.packets} == {"base"}
    assert release.commitment == key.releases[0].commitment


def test_hub_base_is_bound_without_downloading_weights(run_embed, hub, tmp_path):
    expected_hashes = write_base(hub.root / "maker/base")
    exit_code, stdout_lines, _ = run_embed("maker/base")
    base = load_key(tmp_path / "key").releases[0].tag_base
    assert (exit_code, base.name, base.files) == (0, "maker/base", expected_hashes)
    assert f"Base:             bound to maker/base at {base.revision}" in stdout_lines
    assert not [path for path in hub.list_request_paths() if path.endswith(".safetensors")]
    api = HfApi(hub.url, token=False)
    assert find_base("maker/base", api).identity == base
    assert find_tag_base(base, api).paths.keys() == expected_hashes.keys()


def test_base_option_overrides_config(run_embed, hub, tmp_path):
    expected_hashes = write_base(tmp_path / "local")
    assert run_embed("maker/base", "--base", "local")[0] == 0
    assert load_key(tmp_path / "key").releases[0].tag_base.files == expected_hashes
    assert not hub.requests


def test_library_binds_the_base_in_the_config(tmp_path):
    expected_hashes = write_base(tmp_path / "base")
    write_peft(make_realistic_adapter(0), tmp_path / "original", str(tmp_path / "base"))
    result = embed_tag(read_owned(tmp_path / "original"), tmp_path / "key", tmp_path / "out")
    assert (result.release.tag_base.files, result.unbound_reason) == (expected_hashes, None)


def test_single_file_base_is_found_under_any_name_and_checked(tmp_path):
    write_base(tmp_path / "base")
    identity = identify_base(str(tmp_path / "base" / SHARDS[0]))
    moved = shutil.move(tmp_path / "base" / SHARDS[0], tmp_path / "moved.safetensors")
    assert [*find_tag_base(identity, location=str(moved)).paths.values()] == [moved]
    with pytest.raises(BaseModelError, match="hash differs"):
        find_tag_base(identity, location=str(tmp_path / "base" / SHARDS[1]))


@pytest.mark.parametrize("options", [(), ("--base", "maker/base")])
def test_offline_embed_is_fast_and_unbound(run_embed, tmp_path, monkeypatch, options):
    monkeypatch.setenv("LORAGUARD_BASE_HUB", "http://127.0.0.1:1")
    start_time = time.monotonic()
    exit_code, stdout_lines, _ = run_embed("maker/base", *options)
    assert time.monotonic() - start_time < 10
    assert (exit_code, load_key(tmp_path / "key").releases[0].tag_base) == (0, None)
    assert any("unbound: cannot get the base model maker/base" in line for line in stdout_lines)


def test_masked_hashes_of_gated_base_are_not_bound(run_embed, hub, tmp_path):
    lfs = {"sha256": "*" * 64, "size": 1, "pointerSize": 1}
    siblings = [{"rfilename": "config.json"}, {"rfilename": "model.safetensors", "lfs": lfs}]
    hub.faults["maker/base"] = JSONResponse({"id": "maker/base", "siblings": siblings})
    exit_code, stdout_lines, _ = run_embed("", "--base", "maker/base")
    assert (exit_code, load_key(tmp_path / "key").releases[0].tag_base) == (0, None)
    assert any("unbound: maker/base is gated" in line for line in stdout_lines)


@pytest.mark.parametrize("status", [200, 503])
def test_unusable_hub_response_leaves_tag_unbound(run_embed, hub, tmp_path, status):
    hub.faults["maker/base"] = PlainTextResponse("<html>", status)
    assert run_embed("maker/base")[0] == 0
    assert load_key(tmp_path / "key").releases[0].tag_base is None


@pytest.mark.parametrize("name", ["maker/typo", "./typo", "typo.safetensors", "original", ""])
def test_missing_base_is_an_error_only_if_explicit(run_embed, tmp_path, name):
    exit_code, _, (line,) = run_embed("", "--base", name)
    assert exit_code == 2 and name in line
    assert not (tmp_path / "key").exists() and not (tmp_path / "out").exists()
    exit_code, stdout_lines, _ = run_embed(name)
    assert exit_code == 0 and any("unbound" in line for line in stdout_lines)


def test_suggested_weights_only_command_keeps_the_base(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LORAGUARD_BASE_HUB", "http://127.0.0.1:1")
    expected_hashes = write_base(tmp_path / "base")
    write_peft(make_realistic_adapter(0), tmp_path / "original", "")
    exit_code, _, (*_, command) = cli(
        "embed", "original", "--key", "key", "--out", "out", "--base", "base"
    )
    assert exit_code == 2 and cli(*shlex.split(command)[1:])[0] == 0
    assert load_key(tmp_path / "key").releases[0].tag_base.files == expected_hashes


def test_trained_and_transferred_tags_are_bound_to_the_loaded_base(tiny_mark, tiny_model, tmp_path):
    model = tiny_model("t5")
    assert tiny_mark.key.releases[0].tag_base == model.identity
    key_path = shutil.copy(tiny_mark.key_path, tmp_path / "key")
    write_peft(make_random_adapter(model.get_attention_layout(), size=0.001), tmp_path / "task", "")
    original, mark = read_owned(tmp_path / "task"), read_owned(tiny_mark.directory / "marked")
    add_triggers(model, original, mark, key_path, tmp_path / "out", Job(FAST_TRAINING_CONFIG))
    assert load_key(key_path).releases[1].tag_base == model.identity
