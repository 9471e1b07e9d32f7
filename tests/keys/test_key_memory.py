"""Parsing a key takes memory in proportion to its size, whatever it contains."""

import os
import subprocess
import sys

import pytest

from watermarking.errors import KeyFileError
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key, save_key
from watermarking.keys.parts import BaseIdentity, TriggerPart

MIB = 2**20
PARSER = """
import resource, sys
from pathlib import Path
from scanner.portal.registration import Registration
from watermarking.errors import KeyFileError, format_error
from watermarking.keys.keyfile import load_key

resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
for path in map(Path, sys.argv[1:]):
    try:
        load_key(path)
    except KeyFileError as error:
        print(len(format_error(error)))
    try:
        Registration.model_validate_json(b'{"key":%s}' % path.read_bytes())
    except ValueError as error:
        print(len(format_error(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_crafted_keys_are_rejected_within_a_memory_limit(tmp_path):
    emoji = "\N{GRINNING FACE}".encode()
    fields = {
        "empty_lists": b'"releases":[%s[]]' % (b"[]," * 8 * MIB),
        "empty_objects": b'"releases":[%s{}]' % (b"{}," * 500_000),
        "unknown_fields": b",".join(b'"a%d":0' % index for index in range(500_000)),
        "long_field_name": b'"%s":0' % (emoji + b"x" * 24 * MIB),
        "long_value": b'"releases":[{"triggers":{"base":{"name":"%s"}}}]'
        % (emoji + b"x" * 24 * MIB),
    }
    for name, content in fields.items():
        (tmp_path / name).write_bytes(b'{"format":"loraguard-key",%s}' % content)
    process = subprocess.run(
        [sys.executable, "-c", PARSER, *(tmp_path / name for name in fields)],
        env=os.environ | {"RUST_BACKTRACE": "0"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert process.returncode == 0, process.stderr[-500:]
    message_lengths = [*map(int, process.stdout.split())]
    assert len(message_lengths) == 2 * len(fields) and max(message_lengths) < 500


def test_large_key_round_trips_and_damage_is_located(tmp_path):
    base = BaseIdentity(name="bäse", revision=None, files={"model.safetensors": "0" * 64})
    modules = {f"model.layers.0.experts.{index}.up_proj": (8, 8) for index in range(20_000)}
    key = Key.generate().with_release(TriggerPart(base=base, pool="0" * 64, modules=modules))
    save_key(key, tmp_path / "key")
    content = (tmp_path / "key").read_bytes()
    assert len(content) > MIB and load_key(tmp_path / "key") == key
    (tmp_path / "key").write_bytes(content.replace(b'"number": 1', b'"number": 0'))
    with pytest.raises(KeyFileError, match=r"releases\.0\.number"):
        load_key(tmp_path / "key")
    (tmp_path / "key").write_bytes(content[:-100])
    with pytest.raises(KeyFileError, match="is damaged"):
        load_key(tmp_path / "key")
