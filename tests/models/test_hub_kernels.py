"""No code path that imports bitsandbytes may request a kernel from the Hub."""

import os
import subprocess
import sys

import pytest
from fixtures.raw_servers import serve_raw

pytest.importorskip("bitsandbytes")

# bitsandbytes is imported once per process, so scenarios are forks that share the slow imports.
SCRIPT = """
import os, sys, traceback
import torch
from watermarking.checkpoints.matrices import SCHEMES
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime

class SimulateAvx512Bf16:
    def find_spec(self, name, path=None, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: True

def load_4bit_base():
    load_model(find_base(sys.argv[1]), Runtime(device="cpu", precision="4bit"))

def dequantize_checkpoint():
    try:
        SCHEMES[1].dequantize({"weight": torch.zeros(1, 1, dtype=torch.uint8)})
    except ValueError:
        pass

def import_demo():
    import scanner.demo.images.pipeline

sys.meta_path.insert(0, SimulateAvx512Bf16())
assert "bitsandbytes" not in sys.modules
for scenario in (load_4bit_base, dequantize_checkpoint, import_demo):
    if os.fork() == 0:
        try:
            scenario()
            print("bitsandbytes" in sys.modules, flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def test_importing_bitsandbytes_requests_no_kernel(tiny_base, tmp_path):
    response = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    command = [sys.executable, "-c", SCRIPT, tiny_base("chat")]
    with serve_raw(lambda: [response]) as (url, requests):
        overrides = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        environment = os.environ | overrides | {"NO_PROXY": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True, timeout=180
        )
    assert result.stdout.split() == ["True"] * 3, result.stderr
    assert [request.split(b"\r\n")[0] for request in requests] == []
