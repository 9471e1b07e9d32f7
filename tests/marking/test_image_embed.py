"""A complete `embed` of an image adapter, at the product's thresholds."""

import shutil

import diffusers
import torch
from fixtures.bases import make_random_adapter
from fixtures.pipelines import IMAGE_SIZE

from watermarking import TrainingOptions, embed_watermark, verify_suspect
from watermarking.dialects.peft.writer import write_peft
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P, MATCH_LOG10_P
from watermarking.training.config import PRESETS, TrainingConfig

WIDTH = 128
"""The shared tiny pipelines are too narrow to store a conclusive mark."""
LAYOUT = {
    "transformer.transformer_blocks.0.attn.to_out.0": (WIDTH, WIDTH),
    "transformer.transformer_blocks.0.ff.net.0.proj": (4 * WIDTH, WIDTH),
    "transformer.transformer_blocks.0.ff.net.2": (WIDTH, 4 * WIDTH),
    "transformer.proj_out": (32, WIDTH),
}
FAST_CONFIG = TrainingConfig(
    max_steps=25,
    learning_rate=1.5,
    weight_decay=0,
    target_divergence=100,
    reference_prompt_count=16,
    scale_range=(1, 1),
    shadow_count=0,
    seed=0,
)


def write_wide_pipeline(source, directory):
    shutil.copytree(source, directory)
    config = diffusers.SD3Transformer2DModel.load_config(directory / "transformer")
    config |= {"num_layers": 1, "num_attention_heads": WIDTH // 16, "caption_projection_dim": WIDTH}
    torch.manual_seed(0)
    diffusers.SD3Transformer2DModel.from_config(config).save_pretrained(directory / "transformer")


def test_image_embed_writes_conclusive_triggers_and_tag(tiny_pipeline, tmp_path, monkeypatch):
    base, original, marked, key = (tmp_path / name for name in ("base", "original", "out", "key"))
    write_wide_pipeline(tiny_pipeline("sd3"), base)
    write_peft(make_random_adapter(LAYOUT, rank=32, size=0.02), original, str(base))
    monkeypatch.setitem(PRESETS, "light", FAST_CONFIG)
    options = TrainingOptions(preset="light", image_size=IMAGE_SIZE, precision="float32")
    random_state = torch.get_rng_state()

    result = embed_watermark(original, key, marked, options=options)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert (result.release.triggers.kind, result.step_count) == ("image", FAST_CONFIG.max_steps)
    assert result.weakest_packet_log10_p <= CONCLUSIVE_LOG10_P
    assert result.tag.release == result.release
    finding = verify_suspect(marked, key)
    assert (finding.verdict, finding.operation) == ("match", "addition")
    assert max(finding.tests[name]["log10_p"] for name in ("triggers", "tag")) <= MATCH_LOG10_P
    assert verify_suspect(original, key).verdict == "no_match"
