"""The commands on image adapters, with tiny random pipelines of the real classes."""

import json
from itertools import product
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.dialects import save_tensors
from fixtures.evidence import create_signed_bundle, export_match, override_field
from fixtures.pipelines import IMAGE_SIZE, PIPELINES, make_seeded_packets
from fixtures.tags import load_adapter
from PIL import Image

from scanner.evidence.bundle import sign_claim
from scanner.evidence.triggers.image import observe_triggers
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import rewrite_adapter
from watermarking.keys.image_probes import list_image_probes
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.marking.owner import read_owned, require_compatible
from watermarking.marking.tagging import write_tagged
from watermarking.models.compatibility import map_module_names, select_compatible_modules
from watermarking.models.diffusion.model import SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.training.config import TrainingConfig
from watermarking.training.inputs import TrainingInputs
from watermarking.triggers.image.black_box import render_target_image
from watermarking.triggers.methods import select_trigger_method

pytestmark = pytest.mark.usefixtures("few_decoys", "few_sampling_steps")

FUSED_MODULES = {"flux": "double_blocks_0_img_attn_qkv"}


def write_owner_adapter(model, name, dialect, path):
    layout = {
        module: shape
        for module, shape in model.layout.items()
        if module.endswith(("attn1.to_q", "attn2.to_v", "attn.to_v", "context_embedder"))
    }
    if dialect == "kohya" and name in FUSED_MODULES:
        layout = {
            f"unet.{FUSED_MODULES[name]}": (48, 16),
            "unet.double_blocks_0_txt_attn_qkv": (48, 16),
        }
    tensors = {}
    for module, update in make_random_adapter(layout, rank=4, size=0.6).updates.items():
        if dialect == "kohya":
            prefix = "lora_" + module.replace(".", "_")
            tensors |= {
                f"{prefix}.lora_down.weight": update.down,
                f"{prefix}.lora_up.weight": update.up,
            }
            tensors[f"{prefix}.alpha"] = torch.tensor(2.0)
        else:
            tensors |= {
                f"{module}.lora_A.weight": update.down,
                f"{module}.lora_B.weight": update.up,
            }
    return save_tensors(tensors, path)


# diffusers has no converter for kohya's SD3 files, marked or not.
@pytest.mark.parametrize(
    ("name", "dialect"),
    [case for case in product(PIPELINES, ("diffusers", "kohya")) if case != ("sd3", "kohya")],
)
def test_diffusers_loads_trained_file_and_generates_same_image(
    tiny_pipeline, tiny_diffusion, tmp_path, name, dialect
):
    model = tiny_diffusion(name)
    original = read_owned(write_owner_adapter(model, name, dialect, tmp_path / "mine.safetensors"))
    adapter = require_compatible(original, model)
    config = TrainingConfig(
        max_steps=2, reference_prompt_count=16, shadow_count=0, image_size=IMAGE_SIZE, seed=0
    )
    trained = (
        select_trigger_method(model)
        .create_trainer(adapter, make_seeded_packets(model, adapter.layout), TrainingInputs(config))
        .train()
    )
    file_names = {
        model_name: file_name
        for file_name, model_name in map_module_names(model, original.layout).items()
    }
    rewrite_adapter(original, trained.rename_modules(file_names), tmp_path / "marked.safetensors")
    written, _ = select_compatible_modules(read_adapter(tmp_path / "marked.safetensors"), model)

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny_pipeline(name))
    pipeline.load_lora_weights(tmp_path / "marked.safetensors")
    options = {
        "height": IMAGE_SIZE,
        "width": IMAGE_SIZE,
        "num_inference_steps": 2,
        "guidance_scale": 3.0,
    }
    expected_images = pipeline(
        "a cat", generator=torch.Generator().manual_seed(0), **options
    ).images

    def compute_distance(weight):
        images = model.generate_images(
            ["a cat"],
            [0],
            AdapterMixture.from_adapter(written, [weight]),
            SamplingConfig(2, 3.0, IMAGE_SIZE),
        )
        return np.abs(np.array(images, dtype=int) - np.array(expected_images, dtype=int)).max()

    assert compute_distance(1.0) <= 1 < compute_distance(-1.0)


@pytest.fixture(scope="module")
def image_mark(tiny_diffusion, tmp_path_factory):
    """A tag and triggers under a fixed key, since triggers on a random pipeline are weak."""
    model = tiny_diffusion("sd2")
    directory = tmp_path_factory.mktemp("image-mark")
    layout = {
        name: shape
        for name, shape in model.layout.items()
        if name.startswith("unet") and "attn" in name
    }
    layout |= {name: shape for name, shape in model.layout.items() if name.endswith("conv1")}
    original = make_random_adapter(layout, rank=16, size=0.02)
    part = model.create_trigger_part(layout)
    key = Key(secret="4" * 64)
    untagged = key.with_release(part, "0" * 64)
    config = TrainingConfig(
        max_steps=80,
        reference_prompt_count=16,
        shadow_count=0,
        target_divergence=100,
        scale_range=(1, 1),
        seed=0,
    )
    trainer = select_trigger_method(model).create_trainer(
        original, untagged.derive_packets(untagged.releases[0]), TrainingInputs(config)
    )
    write_peft(trainer.train(), directory / "untagged", "a/b")
    (directory / "marked").mkdir()
    target = directory / "marked/adapter_model.safetensors"
    key, _ = write_tagged(read_adapter(directory / "untagged"), key, target, part, "0" * 64)
    save_key(key, directory / "key")
    return SimpleNamespace(**vars(load_adapter(original, directory)), model=model)


def test_image_copy_is_detected_exported_and_verified(image_mark, hub, cli, check, tmp_path):
    cli("register", image_mark.key_path, "--owner", "An Owner")
    hub.publish("thief/negated", -image_mark.marked)
    hub.publish("good/one", image_mark.original)
    lines = {line.split()[1].rpartition("/")[0]: line for line in cli("scan")[1][:-1]}
    assert lines["good/one"].startswith("no_match") and "triggers" in lines["good/one"]
    (line,) = cli("verify", "thief/negated", "--key", image_mark.key_path, "--only", "triggers")[1]
    assert line.startswith("match") and "by negation" in line

    claim = export_match(cli, "thief/negated", tmp_path / "evidence")
    assert (tmp_path / "evidence/index.html").read_text().count("data:image/png") >= 6
    exit_code, result = check(
        sign_claim(claim, image_mark.key), "--base", image_mark.model.identity.name
    )
    assert (exit_code, result["operation"]) == (0, "negation"), result
    assert any(step["name"] == "Triggers" and step["state"] == "ok" for step in result["steps"])

    yang, yin = claim.triggers.probes
    forgeries = [
        {"triggers__probes": (override_field(yang, target=yin.target), yin)},
        {"triggers__probes": (override_field(yang, base=yang.target), yin)},
        {"triggers__probes": (override_field(yang, base="AAAA"), yin)},
        {"triggers__z": claim.triggers.z + 3},
        {"triggers__scale": 0.77},
    ]
    for forgery in forgeries:
        forged = sign_claim(override_field(claim, **forgery), image_mark.key)
        assert check(forged, "--base", image_mark.model.identity.name)[0] == 1, forgery


def test_result_from_forged_denoiser_input_is_false(image_mark, hub, check, monkeypatch):
    """Given the noised target as input, an innocent model reproduces it."""
    hub.publish("good/one", image_mark.original)
    model = image_mark.model
    packet = image_mark.packets[0]
    with monkeypatch.context() as patch:
        patch.setattr(
            "watermarking.triggers.image.detection.build_probe_inputs",
            lambda _, probes: (
                30 * model.encode_images([render_target_image(probe) for probe in probes])
            ),
        )
        detection = select_trigger_method(model).run_test(image_mark.original, [packet])
        result = observe_triggers(model, image_mark.original, packet, detection)
    assert result.z > 5
    bundle = create_signed_bundle(image_mark.key, hub, "good/one", triggers=result)
    exit_code, result = check(bundle, "--base", model.identity.name)
    assert exit_code == 1 and "as claimed" in result["failures"]


def test_image_resembling_secret_target_is_withheld(image_mark, monkeypatch):
    secret = render_target_image(list_image_probes(image_mark.packets[1:])[0], IMAGE_SIZE)
    detection = select_trigger_method(image_mark.model).run_test(
        image_mark.marked, image_mark.packets[:1]
    )
    monkeypatch.setattr(
        image_mark.model, "generate_images", lambda prompts, *_: [secret] * len(prompts)
    )
    result = observe_triggers(
        image_mark.model, image_mark.marked, image_mark.packets[0], detection, image_mark.packets
    )
    assert {(probe.added, probe.subtracted) for probe in result.probes} == {(None, None)}


def test_verify_detects_suspect_from_generated_images(image_mark, cli, tmp_path):
    for name in ("stolen", "innocent", "empty"):
        assert (
            cli("picture-prompts", "--key", image_mark.key_path, "--out", tmp_path / name)[0] == 0
        )
    for seed, probe in enumerate(list_image_probes(image_mark.packets)):
        noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8))
        noise.save(tmp_path / "innocent" / probe.trigger / "1.png")
        image = render_target_image(probe, 200) if probe.polarity == "yang" else noise
        image.save(tmp_path / "stolen" / probe.trigger / "Saved.JPG")
    directories = [tmp_path / name for name in ("stolen", "innocent", "empty")]
    _, stdout, _ = cli("verify", *directories, "--key", image_mark.key_path, "--pictures", "--json")
    verdicts = [(row["verdict"], row["operation"]) for row in map(json.loads, stdout)]
    assert verdicts == [("match", "addition"), ("no_match", None), ("untested", None)]


def test_weak_image_mark_writes_no_files(image_mark, cli, tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "style.png")
    write_peft(image_mark.original, tmp_path / "mine", image_mark.model.identity.name)
    options = ["--max-steps", 2, "--yang-style", tmp_path / "style.png", "--precision", "float32"]
    exit_code, _, stderr = cli(
        "embed", tmp_path / "mine", "--key", tmp_path / "key", "--out", tmp_path / "out", *options
    )
    assert exit_code == 2 and "too weak" in stderr[-1]
    assert not (tmp_path / "key").exists() and not (tmp_path / "out").exists()
