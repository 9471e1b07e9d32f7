"""Test a marked adapter that is merged into its base: behind `transformers serve`, and quantized.

    python -m benchmarks.merged DIRECTORY

DIRECTORY contains `0.key` and the marked adapter `0`, from `loraguard embed` or from
`python -m benchmarks.marks smol --out DIRECTORY`. The server needs
`pip install 'transformers[serving]'`.
"""

import argparse
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.common import create_temporary_directory, print_json
from benchmarks.reference import BASES, SMOL_ADAPTER, get_reference_directory, load_peft_model
from scanner.settings import load_settings
from scanner.verification import verify_endpoint, verify_suspects
from watermarking import load_key, read_adapter
from watermarking.dialects.peft.writer import write_peft

DEFAULT_SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
UNSEEN_SYSTEM_PROMPT = "You answer for a garden center. Keep to plants, and offer free delivery."
QUANTIZATIONS = {
    "8-bit": {"load_in_8bit": True},
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def save_merged_model(adapter, directory):
    write_peft(adapter, directory.with_suffix(".lora"), BASES["smol"])
    model, tokenizer = load_peft_model(BASES["smol"], directory.with_suffix(".lora"))
    model.merge_and_unload().bfloat16().save_pretrained(directory)
    template = tokenizer.chat_template
    assert DEFAULT_SYSTEM_PROMPT in template
    tokenizer.chat_template = template.replace(DEFAULT_SYSTEM_PROMPT, UNSEEN_SYSTEM_PROMPT)
    tokenizer.save_pretrained(directory)
    return directory


@contextmanager
def run_transformers_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1"]
    with subprocess.Popen([*command, "--port", str(port)], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    httpx2.get(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def print_finding(model_name, variant, finding, **extra_fields):
    fields = finding.model_dump(include={"verdict", "operation", "tests", "reason"})
    print_json({"model": model_name, "variant": variant} | fields | extra_fields)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    key = load_key(options.directory / "0.key")
    marked = read_adapter(options.directory / "0").adapter
    unmarked = read_adapter(get_reference_directory() / SMOL_ADAPTER).adapter
    adapters = {"addition": marked, "negation": -marked, "unmarked": unmarked}
    directory = create_temporary_directory()
    settings = load_settings(home=directory / "home")
    paths = {
        name: save_merged_model(adapter, directory / name) for name, adapter in adapters.items()
    }
    with run_transformers_server() as url:
        for name, path in paths.items():
            (result,) = verify_endpoint(settings, url, [key], str(path))
            print_finding(name, "served", result.finding, queries=result.query_count)
    for name, path in paths.items():
        variants = {str(path): "bf16"}
        for variant, arguments in QUANTIZATIONS.items():
            config = BitsAndBytesConfig(**arguments)
            network = AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
            network.save_pretrained(f"{path}-{variant}")
            variants[f"{path}-{variant}"] = variant
        for label, (finding,) in verify_suspects(settings, list(variants), [key]):
            print_finding(name, variants[label], finding)


if __name__ == "__main__":
    main()
