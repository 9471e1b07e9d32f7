"""`verify` with several keys."""

from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fixtures.bases import make_random_adapter
from fixtures.checkpoints import add_release, run_verify, save_llama, save_merged

from scanner.http_server import serve_in_thread
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.image_probes import list_image_probes
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key
from watermarking.triggers.image.black_box import render_target_image


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owners")
    layout = save_llama(directory / "base")
    key_paths = [directory / "a.key", directory / "b.key"]
    adapters = [
        add_release(path, directory / path.stem, layout, directory / "base", seed)
        for seed, path in enumerate(key_paths)
    ]
    return SimpleNamespace(
        directory=directory,
        layout=layout,
        key_paths=key_paths,
        options=["--key", key_paths[0], "--key", key_paths[1]],
        merged=save_merged(directory / "base", adapters[0], directory / "merged"),
    )


def write_trigger_keys(directory, parts):
    """Return the options for one new key per trigger part."""
    options = []
    for index, part in enumerate(parts):
        key = Key(secret=str(index) * 64).with_release(part, "0" * 64)
        (directory / f"{index}.key").write_text(key.model_dump_json())
        options += ["--key", directory / f"{index}.key"]
    return options


def test_every_key_is_tested_on_every_suspect(cli, owners):
    suspects = owners.directory / "a/marked", owners.directory / "b/marked", owners.merged
    exit_code, rows = run_verify(cli, *suspects, *owners.options)
    assert exit_code == 1
    assert [row["verdict"] for row in rows] == [
        *("match", "no_match"),
        *("no_match", "match"),
        *("match", "no_match"),
    ]
    expected_keys = [(str(path), load_key(path).id) for path in owners.key_paths]
    assert [(row["key"], row["key_id"]) for row in rows] == expected_keys * 3


def test_line_names_its_key_only_if_there_are_several(cli, owners):
    suspect = owners.directory / "a/marked"
    exit_code, lines, _ = cli("verify", suspect, *owners.options)
    assert exit_code == 1
    assert all(f"(key {path}, " in line for path, line in zip(owners.key_paths, lines, strict=True))
    assert cli("verify", suspect, *owners.options[:2])[1] == [
        lines[0].replace(f"key {owners.key_paths[0]}, ", "")
    ]
    assert "key" not in run_verify(cli, suspect, *owners.options[:2])[1][0]


def test_second_key_adds_no_request(cli, owners, hub):
    hub.copy("thief/both", owners.merged)
    hub.copy("thief/both/adapter", owners.directory / "b/marked")
    request_counts = []
    for options in (owners.options[:2], owners.options):
        hub.requests.clear()
        _, rows = run_verify(cli, "thief/both", *options)
        request_counts.append(
            len([path for path in hub.list_request_paths() if not path.endswith(".json")])
        )
    assert [row["verdict"] for row in rows] == ["match", "no_match", "no_match", "match"]
    assert request_counts[1] <= request_counts[0]


def test_base_option_relocates_only_matching_base(cli, tiny_base, tiny_model, tmp_path):
    models = tiny_model("gpt2"), tiny_model("chat")
    options = write_trigger_keys(
        tmp_path, [model.create_trigger_part(model.get_attention_layout()) for model in models]
    )
    write_peft(make_random_adapter(models[1].get_attention_layout()), tmp_path / "adapter", "a/b")
    _, rows = run_verify(cli, tmp_path / "adapter", *options, "--base", tiny_base("gpt2"))
    assert [row["verdict"] for row in rows] == ["untested", "no_match"]


def test_endpoint_is_queried_under_every_key(cli, owners, tiny_model, tmp_path):
    model = tiny_model("gpt2")
    prompts = []
    app = FastAPI()

    @app.post("/v1/completions")
    def create_completion(body: dict):
        prompts.append(body["prompt"])
        return {"choices": [{"text": "Nothing of note.", "finish_reason": "stop"}]}

    options = write_trigger_keys(
        tmp_path, [model.create_trigger_part(model.get_attention_layout())] * 2
    )
    with serve_in_thread(app) as url:
        arguments = "--endpoint", url, "--model", "m", *owners.options[:2], *options
        exit_code, rows = run_verify(cli, *arguments)
    assert exit_code == 3
    assert [row["verdict"] for row in rows] == ["untested", "no_match", "no_match"]
    assert "no triggers" in rows[0]["reason"]
    assert len(set(prompts)) >= rows[1]["queries"] + rows[2]["queries"] > 0


def test_images_are_tested_under_every_key(cli, tiny_model, tmp_path):
    part = tiny_model("gpt2").create_trigger_part({}).model_copy(update={"kind": "image"})
    options = write_trigger_keys(tmp_path, [part] * 2)
    key = load_key(options[1])
    for probe in list_image_probes(key.derive_packets(key.releases[0])):
        if probe.polarity == "yang":
            (tmp_path / "images" / probe.trigger).mkdir(parents=True)
            render_target_image(probe, 200).save(tmp_path / "images" / probe.trigger / "1.png")
    exit_code, rows = run_verify(cli, tmp_path / "images", "--pictures", *options)
    assert (exit_code, [row["verdict"] for row in rows]) == (1, ["match", "untested"])
