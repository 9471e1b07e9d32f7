"""Which base `verify` subtracts from a whole model, and which verdicts that base permits."""

import shutil
from types import SimpleNamespace

import pytest
from fixtures.bases import make_random_adapter
from fixtures.checkpoints import (
    LARGE_FACTOR_SIZE,
    SMALL_FACTOR_SIZE,
    add_release,
    get_verdicts,
    run_verify,
    save_llama,
    save_merged,
)
from safetensors.torch import load_file, save_file

from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key
from watermarking.models.basefiles import find_base


@pytest.fixture
def create_release(tmp_path):
    def create_models(*, is_bound, size=SMALL_FACTOR_SIZE):
        base = tmp_path / "base"
        key_path = tmp_path / "key"
        layout = save_llama(base)
        marked = add_release(key_path, tmp_path / "1", layout, is_bound and base, size=size)
        return SimpleNamespace(
            base=base,
            key_path=key_path,
            layout=layout,
            marked=marked,
            copy=save_merged(base, marked, tmp_path / "copy"),
            innocent=save_merged(
                base, make_random_adapter(layout, 9, size=size), tmp_path / "innocent"
            ),
        )

    return create_models


def test_bound_base_is_located_without_base_option(cli, create_release):
    release = create_release(is_bound=True)
    suspects = release.copy, release.innocent, release.base
    verdicts = get_verdicts(cli, *suspects, "--key", release.key_path)
    assert verdicts == ["match", "no_match", "no_match"]


def test_base_option_cannot_replace_a_bound_base(cli, create_release, tmp_path):
    release = create_release(is_bound=True)
    arguments = release.base, release.copy, "--key", release.key_path, "--base", release.copy
    assert get_verdicts(cli, *arguments) == ["lead", "match"]

    moved_base = release.base.rename(tmp_path / "moved")
    _, (row,) = run_verify(cli, moved_base, *arguments[2:])
    assert row["verdict"] == "lead"
    assert "not bound" in row["reason"]


@pytest.mark.parametrize("kind", ["directory", "file", "hub"])
def test_base_option_relocates_a_bound_base(cli, create_release, tmp_path, hub, monkeypatch, kind):
    monkeypatch.setenv("LORAGUARD_BASE_HUB", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    release = create_release(is_bound=True)
    moved_base = release.base.rename(tmp_path / "moved")
    hub.copy("mirror/base", moved_base)
    locations = {
        "directory": moved_base,
        "file": shutil.copy(moved_base / "model.safetensors", tmp_path / "renamed.safetensors"),
        "hub": "mirror/base",
    }
    arguments = release.copy, release.innocent, "--key", release.key_path
    assert get_verdicts(cli, *arguments) == ["untested", "untested"]
    assert get_verdicts(cli, *arguments, "--base", locations[kind]) == ["match", "no_match"]


def test_unbound_base_gives_at_most_a_lead(cli, create_release):
    release = create_release(is_bound=False)
    for suspect, base in ((release.copy, release.base), (release.base, release.copy)):
        exit_code, (row,) = run_verify(cli, suspect, "--key", release.key_path, "--base", base)
        assert (exit_code, row["verdict"]) == (0, "lead")
        assert "not bound" in row["reason"]
    arguments = release.innocent, "--key", release.key_path, "--base", release.base
    assert get_verdicts(cli, *arguments) == ["no_match"]


def test_high_magnitude_merge_matches_with_no_base(cli, create_release):
    release = create_release(is_bound=False, size=LARGE_FACTOR_SIZE)
    arguments = release.copy, release.base, "--key", release.key_path
    assert get_verdicts(cli, *arguments) == ["match", "untested"]
    assert get_verdicts(cli, *arguments, "--base", release.copy) == ["match", "lead"]


def test_unbound_base_containing_adapter_gives_untested(cli, create_release):
    release = create_release(is_bound=False, size=0.017)
    _, (row,) = run_verify(cli, release.copy, "--key", release.key_path, "--base", release.copy)
    assert row["verdict"] == "untested"
    assert "merged into it" in row["reason"]


def test_later_release_matches_on_base_containing_earlier_release(cli, create_release, tmp_path):
    release = create_release(is_bound=True)
    second_adapter = add_release(
        release.key_path, tmp_path / "2", release.layout, release.copy, seed=1
    )
    second_copy = save_merged(release.copy, second_adapter, tmp_path / "second")
    _, rows = run_verify(cli, release.base, release.copy, second_copy, "--key", release.key_path)
    assert [(row["verdict"], row["release"]) for row in rows] == [
        ("no_match", None),
        ("match", 1),
        ("match", 2),
    ]


def test_base_of_the_triggers_does_not_bind_the_tag(cli, tiny_base, tiny_model, tmp_path):
    """A claimant adds triggers, on a base that contains the tag, once the signs are known."""
    model = tiny_model("chat")
    layout = model.get_attention_layout()
    marked = add_release(tmp_path / "key", tmp_path, layout)
    forged_base = save_merged(tiny_base("chat"), marked, tmp_path / "forged")
    identity = find_base(str(forged_base)).identity
    triggers = model.create_trigger_part(layout).model_copy(update={"base": identity})
    key = load_key(tmp_path / "key")
    (release,) = key.releases
    forged = Key(secret=key.secret).with_release(triggers, release.salt, release.tag)
    (tmp_path / "forged.key").write_text(forged.model_dump_json())
    arguments = tiny_base("chat"), "--key", tmp_path / "forged.key", "--only", "tag"
    assert get_verdicts(cli, *arguments) == ["lead"]


@pytest.mark.parametrize(("width", "is_bound"), [(32, True), (512, False), (128, True)])
def test_release_for_another_model_changes_no_verdict(
    cli, create_release, tmp_path, width, is_bound
):
    release = create_release(is_bound=True)
    other_layout = save_llama(tmp_path / "other", seed=1, width=width)
    other_base = is_bound and tmp_path / "other"
    add_release(release.key_path, tmp_path / "2", other_layout, other_base, seed=1)
    arguments = release.copy, release.innocent, "--key", release.key_path, "--base", release.base
    _, rows = run_verify(cli, *arguments)
    assert [(row["verdict"], row["reason"]) for row in rows] == [
        ("match", None),
        ("no_match", None),
    ]


@pytest.mark.parametrize("max_magnitude", [1e-42, 1e-22, 1e20, 3e38])
def test_model_with_extreme_weights_is_untested(cli, create_release, max_magnitude):
    release = create_release(is_bound=True)
    path = release.innocent / "model.safetensors"
    weights = load_file(path).items()
    save_file({name: weight / weight.abs().max() * max_magnitude for name, weight in weights}, path)
    assert get_verdicts(cli, release.innocent, "--key", release.key_path) == ["untested"]
