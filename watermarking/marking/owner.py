"""An owner's files: validating the adapter, and writing its marked copy.

Unlike a suspect, the adapter must be fully supported. The copy appears only after its key is saved.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from watermarking.adapters.adapter import Adapter
from watermarking.adapters.wrappers import strip_wrappers
from watermarking.containers.pickles import PickleFile
from watermarking.dialects import roles
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.filenames import WEIGHT_SUFFIXES
from watermarking.dialects.peft.names import CONFIG_FILE, WEIGHT_FILES
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, BaseModelError, KeyFileError, OutputPathError
from watermarking.files import StrPath, require_unused_path, stage_directory, stage_file
from watermarking.keys.key import Key
from watermarking.keys.keyfile import lock_key_for_release
from watermarking.models.compatibility import select_compatible_modules
from watermarking.module_names import normalize_module_name

if TYPE_CHECKING:
    from watermarking.models.loading import Model


def read_owned(path: StrPath) -> AdapterFile:
    """Read an adapter, and raise AdapterError if no marked copy can be written in its format."""
    file = read_adapter(Path(path))
    if file.dialect in ("mlx", "gguf"):
        reason = f"{file.dialect.upper()} files are only read, so mark a PEFT copy and convert that"
        raise _create_error(file, reason)
    for module in file.modules.values():
        if (method := module.decomposition.method) != "LoRA":
            raise _create_error(file, f"{method} cannot be rewritten, only plain LoRA")
    if file.skip_messages:
        raise _create_error(file, file.skip_messages[0])
    if any("down" not in module.tensor_names for module in file.modules.values()):
        raise _create_error(file, "it mixes MLX's factors with others")
    if any(map(roles.is_magnitude, file.ignored)):
        raise _create_error(file, "DoRA cannot be rewritten, only plain LoRA")
    if isinstance(file.source, PickleFile) and not file.source.contains_only_tensors:
        raise _create_error(file, "its pickle holds more than tensors, so save those alone first")
    if len({normalize_module_name(name) for name in file.modules}) < len(file.modules):
        raise _create_error(file, "it stores one module under two names")
    if file.inactive:
        raise _create_error(file, f"PEFT would skip its factors for {min(file.inactive)}")
    if not all(module.configured_scale for module in file.modules.values()):
        raise _create_error(file, "its alpha is 0, so it does nothing")
    return file


def get_declared_base(file: AdapterFile) -> str:
    """Return the base model that the adapter's config names, or raise BaseModelError."""
    if not (file.settings and file.settings.base_model_name_or_path):
        raise BaseModelError(f"{file.path.name} names no base model, so name one with `base`")
    return file.settings.base_model_name_or_path


def require_loadable(file: AdapterFile) -> None:
    """Load every module of `file`, and raise AdapterError if one is unusable."""
    if file.adapter.skip_messages:
        raise _create_error(file, file.adapter.skip_messages[0])


def require_trainable(file: AdapterFile) -> None:
    """Raise AdapterError if `file` can be tagged but not trained. This needs no base model."""
    if file.dialect == "peft" and file.settings is None:
        raise _create_error(file, f"there is no {CONFIG_FILE} beside it to give its scale")
    if any(name.endswith("lora_B.bias") for name in file.ignored):
        raise _create_error(file, "LoRA biases cannot be run")


def require_compatible(file: AdapterFile, model: "Model") -> Adapter:
    """Return the adapter with the module names of `model`, which must apply all of it."""
    require_trainable(file)
    require_loadable(file)
    adapter, reason = select_compatible_modules(file.adapter, model)
    if reason:
        raise _create_error(file, reason)
    for name in file.ignored:
        path = strip_wrappers(name)
        # PEFT saves an adapted embedding's base weights beside its factors, unchanged.
        if ".base_layer.weight" in path:
            continue
        module = path.rpartition(".")[0].removesuffix(".base_layer").removesuffix(".token_adapter")
        if module and model.has_module(module):
            raise _create_error(file, f"it replaces the base's {path}, which is not supported")
    return adapter


def _create_error(file: AdapterFile, reason: str) -> AdapterError:
    return AdapterError(f"cannot use {file.path}: {reason}")


def check_output(original: AdapterFile | None, output: Path, key_path: Path) -> None:
    """Raise the errors about `output` and `key_path` that would otherwise follow the marking."""
    if key_path.resolve().is_relative_to(output.resolve()):
        raise OutputPathError(f"the key would be published with {output}: store it elsewhere")
    if _has_weight_suffix(output):
        if original is None or original.settings:
            message = f"a PEFT adapter needs its {CONFIG_FILE}: name a directory, not {output}"
            raise OutputPathError(message)
        if output.suffix.lower() != original.path.suffix.lower():
            message = f"the copy keeps the format of {original.path.name}, unlike {output}"
            raise OutputPathError(message)
    require_unused_path(output.resolve())
    if not _can_create(key_path):
        raise KeyFileError(f"cannot write to {key_path.resolve().parent}, the key's directory")
    if not _can_create(output):
        raise OutputPathError(f"cannot write to {output.resolve().parent}, the parent of {output}")


@contextmanager
def stage_release(
    original: AdapterFile | None, output: Path, key_path: Path
) -> Iterator[tuple[Key, Path]]:
    """Yield the locked key and a private path for the weights, then copy them to `output`.

    The block must save the key. Until then no release can detect the weights, so they stay
    outside `output`, where a killed process would leave them to be uploaded.
    """
    check_output(original, output, key_path)
    file_name = original.path.name if original else WEIGHT_FILES[0]
    with (
        lock_key_for_release(key_path) as key,
        tempfile.TemporaryDirectory(prefix="loraguard-") as directory,
    ):
        require_unused_path(output)  # The previous holder of the lock may have written it.
        weights_path = Path(directory, output.name if _has_weight_suffix(output) else file_name)
        yield key, weights_path
        # A moved file would keep the temporary directory's group and ACLs.
        if _has_weight_suffix(output):
            with stage_file(output) as staging_path:
                shutil.copyfile(weights_path, staging_path)
        else:
            with stage_directory(output) as staging_path:
                for path in weights_path.parent.iterdir():
                    shutil.copyfile(path, staging_path / path.name)


def _can_create(path: Path) -> bool:
    ancestor = next(parent for parent in path.resolve().parents if parent.exists())
    return ancestor.is_dir() and os.access(ancestor, os.W_OK)


def _has_weight_suffix(path: Path) -> bool:
    return path.suffix.lower() in WEIGHT_SUFFIXES
