"""Common helpers for the benchmarks: output, timing, servers and synthetic adapters."""

import atexit
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from scanner.settings import Settings
from watermarking import embed_watermark, load_key
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.carriers import Carrier, TagPart
from watermarking.keys.key import Key

COMMAND = str(Path(sys.executable).with_name("loraguard"))


def print_json(value):
    print(json.dumps(value), flush=True)


def print_table_header(*headings):
    print_table_row(*headings)
    print_table_row(*["---"] * len(headings))


def print_table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def measure_seconds(function, *arguments, **keywords):
    """Return the wall-clock duration of one call."""
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def get_peak_rss():
    """Return the peak resident set size of this process, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def create_temporary_directory():
    """Create a directory that is deleted when the process exits."""
    directory = Path(tempfile.mkdtemp(prefix="loraguard-benchmark-"))
    atexit.register(shutil.rmtree, directory)
    return directory


@contextmanager
def run_server(*arguments, environment=None):
    """Run a `loraguard` server command in a subprocess on a free port, and yield its URL."""
    command = [COMMAND, *arguments, "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def register_keys(home, keys, owner="Owner"):
    with Settings(home=home).open_registry() as registry:
        for key in keys:
            registry.keys.register_key(key, owner)


def derive_latest_packets(key):
    return key.derive_packets(key.releases[-1])


def make_random_adapter(layout, rank):
    updates = {
        name: LowRank(torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / 100)
        for name, (outputs, inputs) in layout.items()
    }
    return Adapter(updates)


def create_tagged_copy(adapter_path):
    """Tag an adapter with a new key. Return the key and the path of the marked copy."""
    directory = create_temporary_directory()
    embed_watermark(adapter_path, directory / "key", directory / "marked", weights_only=True)
    return load_key(directory / "key"), directory / "marked"


def create_random_tagged_copy(layout, rank=8):
    """Tag a random adapter, and return what `create_tagged_copy` returns."""
    path = create_temporary_directory() / "original"
    write_peft(make_random_adapter(layout, rank), path, "/no/base")
    return create_tagged_copy(path)


def permute_carriers(tag, rng):
    """Return a tag with different carriers of the same shapes, much faster than tagging."""

    def permute_carrier(carrier):
        matrices = (carrier.decode_right_rows(), carrier.decode_left_rows())
        return Carrier.from_rows(carrier.module, *(rng.permutation(rows, 1) for rows in matrices))

    groups = [list(map(permute_carrier, packet.carriers)) for packet in tag.packets]
    return TagPart.link_carriers(groups)


def generate_tag_key(tag):
    return Key.generate().with_release(None, tag=tag)


def save_as_kohya(adapter, path, dtype=torch.float32):
    tensors = {}
    for name, update in adapter.updates.items():
        prefix = "lora_transformer_" + name.removeprefix("transformer.").replace(".", "_")
        tensors[f"{prefix}.lora_down.weight"] = update.down
        tensors[f"{prefix}.lora_up.weight"] = update.up
        tensors[f"{prefix}.alpha"] = torch.tensor(float(update.rank))
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to(dtype).contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, path)
    return path
