"""The manual's Python snippets run, its links resolve, and its generated pages are current."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from fixtures.bases import FAST_TRAINING_CONFIG, load_network, make_random_adapter
from peft import LoraConfig, get_peft_model

from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.keyfile import load_key
from watermarking.marking.job import Job

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    snippet
    for page in PAGES
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_python_snippet_runs(snippet, tiny_base, tiny_model, tmp_path, monkeypatch):
    base_directory = str(tiny_base("t5"))
    adapter = make_random_adapter(tiny_model("t5").get_attention_layout(), rank=8, size=0.01)
    write_peft(adapter, tmp_path / "my-adapter", base_directory)
    monkeypatch.chdir(tmp_path)
    config = FAST_TRAINING_CONFIG.model_copy(update={"max_steps": 100, "shadow_count": 0})
    initialize_job = Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, *_: initialize_job(job, config))
    variables = {
        "peft_model": get_peft_model(load_network(base_directory), LoraConfig()),
        "task_loss": torch.zeros(()),
    }

    exec(snippet.replace("google/flan-t5-small", base_directory), variables)

    assert len(load_key(tmp_path / "owner.key").releases) == 1
    if "WatermarkLoss" in snippet:
        assert variables["loss"].requires_grad and variables["loss"] > 0
    else:
        assert variables["finding"].verdict == "match"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_generated_references_are_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_references.py"))
    for file_name, content in generator["render_references"]().items():
        assert (ROOT / "docs" / file_name).read_text("utf-8") == content, "run `make docs`"
