"""Reading an adapter of any dialect. The libraries' loaders would let a file overwrite the base."""

from collections import defaultdict
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached

from watermarking.adapters.coverage import get_matrix_shape
from watermarking.containers import limits
from watermarking.containers.limits import SizeLimitError
from watermarking.containers.sniffing import open_container
from watermarking.containers.source import TensorSource
from watermarking.dialects import roles
from watermarking.dialects.adapter_file import AdapterFile, StoredUpdate, infer_decomposition
from watermarking.dialects.filenames import classify_paths, has_weights_name
from watermarking.dialects.peft.config import PeftSettings, parse_config
from watermarking.dialects.peft.names import CONFIG_FILE, WEIGHT_FILES
from watermarking.dialects.registry import ConfiguredModules, detect_dialect
from watermarking.errors import AdapterError, NotAnAdapterError, SkipCode, escape_surrogates
from watermarking.files import StrPath

_MIN_CHECKPOINT_MATRICES = 4
"""A file with fewer is an embedding or a head, and not a full model."""
_MAX_CACHED_CONFIG_BYTES = 2**16


def read_adapter(path: StrPath) -> AdapterFile:
    """Open the adapter at `path`, which is a weights file or a directory that contains one."""
    weights_path = find_weights(Path(path))
    config = None
    if (config_path := weights_path.with_name(CONFIG_FILE)).is_file():
        with config_path.open("rb") as file:
            config = file.read(limits.MAX_CONFIG_BYTES + 1)
    return parse_adapter(weights_path, open_container(weights_path), config)


def find_weights(path: Path) -> Path:
    """Return `path` if it is a weights file, or else the only weights file in its directory."""
    if not path.exists():
        raise AdapterError(f"{path} does not exist")
    if path.is_file() and path.name != CONFIG_FILE:
        return path
    directory = path if path.is_dir() else path.parent
    names = classify_paths(file.name for file in directory.iterdir() if file.is_file()).candidates
    names = list(filter(has_weights_name, names)) or names
    names = [name for name in WEIGHT_FILES if name in names][:1] or names
    if len(names) != 1:
        content = f"several files of weights, so name one: {', '.join(names[:5])}"
        raise AdapterError(f"{directory} holds {content if names else 'no file of weights'}")
    return directory / names[0]


def parse_adapter(path: Path, source: TensorSource, config: bytes | None) -> AdapterFile:
    """Index the modules of `source`. `config` is the `adapter_config.json` in its directory.

    An invalid part of the file is reported in the result, so that it cannot hide the other parts.
    """
    is_small = len(config or b"") < _MAX_CACHED_CONFIG_BYTES
    is_cacheable = source.signature and not source.skip_messages and is_small
    parse_fields = _parse_fields if is_cacheable else _parse_fields.__wrapped__
    return AdapterFile(path, source, *parse_fields(source, config))


# The checkpoints of a training run share a header and a config, as do adapters from one script.
@cached(LRUCache(64), key=lambda source, config: (source.signature, config), lock=Lock())
def _parse_fields(source: TensorSource, config: bytes | None) -> tuple[Any, ...]:
    """Return the fields of an AdapterFile that depend only on its header and `config`."""
    updates, messages = _group_tensors(source)
    if not updates:
        raise SizeLimitError(messages[0]) if messages else _create_empty_error(source, config)
    limits.check_file_size(source.name, sum(info.byte_count for info in source.infos.values()))
    dialect = detect_dialect(source, updates, config)
    modules = dialect.index_modules()
    try:
        modules, config_messages, settings, inactive = dialect.apply_config(modules)
    except AdapterError as error:
        modules, config_messages, settings, inactive = ConfiguredModules(modules, [str(error)])
    messages += [*map(escape_surrogates, config_messages), *source.skip_messages]
    applied = {name for update in modules.values() for name in update.tensor_names.values()}
    ignored = sorted(source.infos.keys() - applied)
    non_empty = (name for name in ignored if source.infos[name].byte_count)
    if unread := list(filter(roles.may_contain_update, non_empty)):
        messages.append(f"{len(unread)} tensors could not be applied, such as {unread[0][:200]}")
    return dialect.name, settings, modules, ignored, messages, inactive


def _group_tensors(source: TensorSource) -> tuple[list[StoredUpdate], list[str]]:
    """Return the updates, with standard PEFT names first, and any limit that excluded one."""
    groups: dict[tuple[str, tuple[str, str], str], dict[str, str]] = defaultdict(dict)
    for name, info in sorted(source.infos.items()):
        is_usable = info.byte_count and info.is_float and len(name) <= limits.MAX_NAME_LENGTH
        if is_usable and (parsed := roles.parse_tensor_name(name)):
            groups[parsed.module_prefix, parsed.affixes, parsed.alpha][parsed.role] = name
    updates = []
    messages = []
    dense_count = 0
    for (module_prefix, _, alpha), names in groups.items():
        try:
            if names.keys().isdisjoint(("down", "a")):
                dense_count += 1
                if dense_count > (limit := limits.MAX_DENSE_MODULES):
                    raise AdapterError(f"it is over the limit of {limit:,} LoHa and LoKr modules")
            shapes = {role: source.infos[name].shape for role, name in names.items()}
            decomposition = infer_decomposition(shapes)
        except AdapterError as error:
            messages = [str(error)]
            continue
        if decomposition:
            tensor_names = {role: names[role] for role in decomposition.roles}
            if alpha in source.infos and set(source.infos[alpha].shape) <= {1}:
                tensor_names["alpha"] = alpha
            updates.append(StoredUpdate(module_prefix, decomposition, tensor_names))
    return sorted(updates, key=lambda update: not update.is_standard), messages


def _create_empty_error(source: TensorSource, config: bytes | None) -> AdapterError:
    if not source.infos and source.skip_messages:
        return AdapterError(source.skip_messages[0], code=SkipCode.UNSUPPORTED)
    if not source.infos:
        return NotAnAdapterError(f"{source.name} holds no tensors")
    settings = PeftSettings() if config is None else parse_config(PeftSettings, config)
    options = settings.list_unsupported_options()
    if example := next(filter(roles.is_adapter_tensor, source.infos), None):
        message = f"none of the tensors in {source.name} could be applied, such as {example[:200]}"
        return AdapterError(options[0] if options else message, code=SkipCode.UNSUPPORTED)
    if options:
        return NotAnAdapterError(options[0], code=SkipCode.UNSUPPORTED)
    shapes = [info.shape for name, info in source.infos.items() if not roles.is_trainer_state(name)]
    if sum(get_matrix_shape(shape) is not None for shape in shapes) >= _MIN_CHECKPOINT_MATRICES:
        message = f"{source.name} holds a model's whole weights and no LoRA factors"
        return NotAnAdapterError(message, code=SkipCode.CHECKPOINT)
    return NotAnAdapterError(f"{source.name} holds no LoRA factors")
