"""Verifying a named suspect, for the `verify` command and the Python API alike."""

import os
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi

from watermarking.checkpoints.matrices import Matrices, index_matrices
from watermarking.containers.sniffing import require_container
from watermarking.containers.source import TensorSource
from watermarking.detection import suspect_files
from watermarking.detection.bases import BaseLocator
from watermarking.detection.detector import Detector, KeyTest, SecretPackets, compute_key_verdict
from watermarking.detection.suspect_files import LocalFiles, ModelFiles, SuspectFiles
from watermarking.detection.whole_weights import WholeWeightTester
from watermarking.dialects import filenames
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.roles import parse_tensor_name
from watermarking.errors import AdapterError, SkipCode, SkipReason, get_skip_reason
from watermarking.files import StrPath
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key
from watermarking.models.runtime import BasePolicy
from watermarking.module_names import normalize_module_name
from watermarking.results.verdicts import Finding, create_untested_finding

NO_ADAPTER_MESSAGE = "it holds no adapter file"
_VERDICT_PRECEDENCE = ("match", "lead", "untested", "no_match")
Suspect = AdapterFile | Matrices | SkipReason
"""An adapter, a full checkpoint, or the reason why a file cannot be tested."""
_POSSIBLE_MODEL_CODES = (
    SkipCode.CHECKPOINT,
    SkipCode.NO_LORA_FACTORS,
    SkipCode.TOO_LARGE,
    SkipCode.UNSUPPORTED,
)


def verify_suspect(suspect: StrPath, key: StrPath | Key) -> Finding:
    """Test the adapter or the full checkpoint at the path `suspect` for the marks of `key`.

    If a directory has several, return the first of a match, a lead and an untested finding, so
    that `no_match` means that every file was tested.
    """
    keys = [key if isinstance(key, Key) else load_key(Path(key))]
    verifier = SuspectVerifier(Detector(), BaseLocator(HfApi(), BasePolicy()), keys)
    return min(
        (finding for _, (finding,) in verifier.verify_files(LocalFiles(os.fspath(suspect)))),
        key=lambda finding: (_VERDICT_PRECEDENCE.index(finding.verdict), finding.log10_p or 0),
    )


class SuspectVerifier:
    """Tests adapters and full checkpoints under `keys`. `only` selects one kind of test.

    `get_secret_packets` takes a key, and the suspect's weights file if it is an adapter.
    """

    def __init__(
        self,
        detector: Detector,
        bases: BaseLocator,
        keys: Sequence[Key],
        only: KeyTest | None = None,
        get_secret_packets: Callable[[Key, Path | None], SecretPackets] = lambda _key, _path: {},
    ) -> None:
        self._tester = WholeWeightTester(detector, bases, keys, only)
        self._keys = keys
        self._only = only
        self._get_secret_packets = get_secret_packets
        self._modules = {normalize_module_name(name) for key in keys for name in key.modules}

    def verify_files(self, files: SuspectFiles) -> Iterator[tuple[str, list[Finding]]]:
        """Yield a label and one finding per key, for every file that may contain weights."""
        is_empty = True
        for label, suspect in _read_suspects(files, self._modules):
            is_empty = False
            try:
                findings = self._test_suspect(suspect)
            except files.read_errors as error:
                findings = self._test_suspect(get_skip_reason(error))
            yield label, findings
        if is_empty:
            yield files.name, [create_untested_finding(NO_ADAPTER_MESSAGE)] * len(self._keys)

    def _test_suspect(self, suspect: Suspect) -> list[Finding]:
        if isinstance(suspect, SkipReason):
            return [create_untested_finding(suspect.message)] * len(self._keys)
        if isinstance(suspect, AdapterFile):
            results = self._tester.test_adapter(suspect)
        else:
            results = self._tester.test_model(suspect)
        weights_path = suspect.path if isinstance(suspect, AdapterFile) else None
        secret_packets = (self._get_secret_packets(key, weights_path) for key in self._keys)
        return list(map(partial(compute_key_verdict, only=self._only), results, secret_packets))


def _read_suspects(files: SuspectFiles, modules: Collection[str]) -> Iterator[tuple[str, Suspect]]:
    """Yield a label and a suspect for every model, adapter and untestable file in `files`.

    `modules` are the normalized names of the marked modules. A download stays on disk until the
    next suspect is requested.
    """
    if files.is_single_file:
        classification = filenames.PathClassification(list(files.paths), {}, [])
    else:
        classification = filenames.classify_paths(files.paths)
    model_paths: set[str] = set()
    factor_paths: set[str] = set()
    for path, model_files in suspect_files.group_model_files(files.paths):
        factor_paths |= yield from _read_model(files, files.label_path(path), model_files)
        model_paths.update(model_files.values())
    labels = files.label_files([*classification.candidates, *classification.skipped])
    remaining_paths = set(classification.candidates) - model_paths | factor_paths
    for path in sorted(remaining_paths, key=_get_sort_key):
        yield from ((labels[path], suspect) for suspect in _read_file(files, path, modules))
    for path, reason in classification.skipped.items():
        if path not in model_paths:
            yield files.label_path(path), reason
    for path in classification.ignored:
        label = files.label_path(path)
        yield from ((label, suspect) for suspect in _read_misnamed_file(files, path, modules))
    for path, reason in sorted(files.unlisted_directories.items()):
        yield files.label_path(path), reason


def _read_model(
    files: SuspectFiles, label: str, model_files: ModelFiles
) -> Generator[tuple[str, Suspect], None, set[str]]:
    """Yield one model. Return the paths of its files with factors, which are adapters too."""
    try:
        sources = files.open_model(model_files)
        matrices = index_matrices(sources)
    except files.read_errors as error:
        first_path, *other_paths = model_files.values()
        if not other_paths:
            with suppress(*files.read_errors), files.open_adapter(first_path) as adapter:
                yield label, adapter
                return set()
        yield label, get_skip_reason(error)
        return set()
    factor_paths = {model_files[name] for name, source in sources.items() if _has_factors(source)}
    if len(sources) > 1 or not factor_paths:
        yield label, matrices
    return factor_paths


def _read_file(files: SuspectFiles, path: str, modules: Collection[str]) -> Iterator[Suspect]:
    """Read `path` as an adapter, or else as a full checkpoint in one file."""
    try:
        with files.open_adapter(path) as adapter:
            yield adapter
            return
    except files.read_errors as error:
        reason = get_skip_reason(error)
    is_expected = files.is_single_file or filenames.has_weights_name(path)
    if reason.code == SkipCode.NOT_WEIGHTS and not is_expected:
        return
    if reason.code in _POSSIBLE_MODEL_CODES:
        try:
            source = files.open_weights(path)
            matrices = index_matrices({PurePosixPath(path).name: source})
        except files.read_errors as error:
            yield get_skip_reason(error) if reason.code == SkipCode.CHECKPOINT else reason
            return
        if any(module in matrices for module in modules):
            yield matrices
            if not _has_factors(source):
                return
    yield reason


def _read_misnamed_file(
    files: SuspectFiles, path: str, modules: Collection[str]
) -> Iterator[Suspect]:
    """Read a file that is not named as weights, if it has the signature of a container."""
    try:
        container = require_container(path, files.read_signature(path))
    except AdapterError as error:
        if error.code in (SkipCode.ARCHIVE, SkipCode.CHECKPOINT):
            yield from _read_file(files, path, modules)
    except files.read_errors as error:
        yield get_skip_reason(error)
    else:
        # A trainer's state also has tensors, so only an adapter or a model in it is reported.
        has_weights_suffix = path.lower().endswith(filenames.WEIGHT_SUFFIXES)
        is_trainer_state = container == "pickle" and has_weights_suffix
        for suspect in _read_file(files, path, modules):
            if not (is_trainer_state and isinstance(suspect, SkipReason)):
                yield suspect


def _has_factors(source: TensorSource) -> bool:
    return any(map(parse_tensor_name, source.infos))


def _get_sort_key(path: str) -> tuple[bool, str]:
    """Sort full checkpoints before adapters. A GGUF merge often keeps "lora" in its name."""
    return filenames.has_adapter_name(path) and not path.endswith(".gguf"), path
