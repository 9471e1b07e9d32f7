"""Opening a remote adapter from its header, without downloading its tensors."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from registry.candidates import ArtifactHashes
from scanner.sources.interface import ModelSource, RangedFile, RangesIgnoredError, RemoteAdapter
from watermarking.containers.sniffing import SNIFF_BYTES, open_container, require_container
from watermarking.containers.source import ByteSource
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.peft.names import WEIGHT_FILES
from watermarking.dialects.reading import parse_adapter
from watermarking.errors import AdapterError, NotAnAdapterError, format_error

MIN_RANGED_READ_BYTES = 8 * 2**20
"""Downloading a smaller file takes fewer requests, and misses nothing."""
SCREENING_BYTE_FRACTION = 0.045


@dataclass(frozen=True)
class RangedAdapter:
    """An adapter whose tensors are fetched on demand. `hashes` are not verified."""

    hashes: ArtifactHashes
    file: AdapterFile
    ranges: RangedFile

    @property
    def remaining_screening_bytes(self) -> int:
        return int(self.ranges.size * SCREENING_BYTE_FRACTION) - self.ranges.bytes_read


def read_header(source: ModelSource, remote: RemoteAdapter) -> RangedAdapter | None:
    """Open `remote` by range, or return None if it has to be downloaded.

    Raises NotAnAdapterError if its first bytes or its header show that it is no adapter.
    """
    weights = remote.weights
    if weights.size < MIN_RANGED_READ_BYTES or not weights.sha256 or remote.has_oversized_config:
        return None
    name = PurePosixPath(weights.path).name
    ranges = source.open_ranges(remote.location, weights.size)
    if require_container(name, bytes(ranges.read_range(0, SNIFF_BYTES))) != "safetensors":
        return None
    config = source.read_config(remote)
    try:
        tensors = open_container(ByteSource(name, weights.size, ranges.read_range))
        file = parse_adapter(Path(name), tensors, config)
    except NotAnAdapterError:
        raise
    except (AdapterError, RangesIgnoredError):
        return None  # Corruption is recorded permanently, so a hashed download must confirm it.
    return RangedAdapter(ArtifactHashes.from_config(weights.sha256, config), file, ranges)


def format_download_error(error: Exception) -> str:
    """Format `error` without PEFT's file names, under which every download is saved."""
    message = format_error(error)
    for name in WEIGHT_FILES:
        message = message.replace(name, "the file")
    return message
