"""Selecting possible adapters by file name. Content is checked later. Imports no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from watermarking.dialects.peft.names import CONFIG_FILE
from watermarking.errors import SkipCode, SkipReason

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".gguf")

_NON_WEIGHT_EXTENSION = re.compile(
    # Text, source code and logs.
    r"md|mdx|rst|txt|jsonl?|ya?ml|toml|ini|cfg|conf|[ct]sv|xml|html?|css|js|pdf|tex|bib|cff|jinja2?"
    r"|pyc?|ipynb|sh|bat|ps1|log|out|err|info|lock|metadata|sha\d*|md5|sig|asc|patch|caption|wandb"
    # Tokenizers and datasets.
    r"|spm|tiktoken|bpe|vocab|parquet|arrow"
    # Images, audio and video.
    r"|png|jpe?g|gif|webp|avif|bmp|tiff?|svg|ico|mp[34]|wav|flac|ogg|webm|mov"
)
_STANDARD_FILE = re.compile(
    r"(?:readme|licen[cs]e|notice|copying|use_policy)(?:\.(?:md|txt|rst))?"
    r"|(?:docker|make|model)file|latest|\.git\w*|\.ds_store|thumbs\.db"
    r"|(?:\w*config|tokenizer|vocab|added_tokens|special_tokens_map|trainer_state)\.json"
    r"|(?:merges|vocab)\.txt|chat_template\.jinja|events\.out\.tfevents\..*"
    r"|(?:tokenizer|spiece|spm|sentencepiece(?:\.bpe)?)\.model(?:\.v\d\w*)?"
)
_TRAINER_STATE = re.compile(
    r"(?:optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states)(?:_\d+)?"
    r"\.(?:bin|pth?|pkl)|.*_optim_states\.pt"
)
_MAX_SMALL_STATE_BYTES = 2**15
"""Scheduler, RNG and argument files are smaller than this, and adapters are larger."""
_ARCHIVE_EXTENSION = re.compile(
    r"zipx?|tar|t[gx]z|tbz2?|tzst|gz|bz2|xz|lzma|lz4|zstd?|7z|rar|cab|iso|nemo|[zr]\d\d"
)
_SPLIT_ARCHIVE = re.compile(r"\.(?:zip|7z|rar|tar|gz|zst)[._-](?:part)?[\w-]{1,8}$")
_OTHER_FORMAT_EXTENSION = re.compile(
    r"onnx(?:_data)?|ort|np[yz]|h5|hdf5|keras|msgpack|pkl|pickle|joblib|dill|pb|tflite|ot|pte|pt2"
    r"|ggml|llamafile|mlmodel|engine|pdparams|distcp|dduf|tensors|data-\d{5}-of-\d{5}"
)
# A weights file with a changed extension, such as `style.safetensors.bak` or `adapter_model.dat`.
_RENAMED_WEIGHTS = re.compile(r"\.(?:safetensors?|gguf|ckpt|pth?)(?![a-z])|^adapter_model")
_SHARD = re.compile(r"(?:diffusion_)?(?:pytorch_)?model(?:\.\w+)?-\d{5}-of-\d{5,6}(?:\.\w+)+")
_INDEX = re.compile(r".*\.index\.(?:.*\.)?json", re.DOTALL)
_MODEL_CONFIGS = ("config.json", "model_index.json")
_ADAPTER_NAME = re.compile(r"adapter_model\.|adapters\.|(?<![a-z])lora")

_LIKELY_MODEL_REASON = SkipReason(SkipCode.CHECKPOINT, "its name is that of a whole model's file")


@dataclass(frozen=True)
class PathClassification:
    """A partition of a repo's or a directory's file paths. Every part is sorted by path."""

    candidates: list[str]
    skipped: dict[str, SkipReason]
    """These could contain weights, and are not read as adapters."""
    ignored: list[str]


def classify_paths(
    paths: Iterable[str], *, skip_likely_models: bool = False, include_trainer_state: bool = False
) -> PathClassification:
    """Classify every relative POSIX path in `paths` by its name and its directory's other names.

    With `skip_likely_models`, GGUF files and files next to a model's config are skipped too, unless
    they are named as adapters or are next to an adapter's config. With `include_trainer_state`,
    files such as `optimizer.pt` next to an adapter's config are candidates.
    """
    entries = [(path, *path.rpartition("/")[::2]) for path in sorted(set(paths))]
    adapter_directories = {directory for _, directory, name in entries if name == CONFIG_FILE}
    model_directories = {directory for _, directory, name in entries if name in _MODEL_CONFIGS}
    indexed_directories = {directory for _, directory, name in entries if _INDEX.fullmatch(name)}
    weight_directories = {directory for _, directory, name in entries if has_weights_name(name)}

    result = PathClassification([], {}, [])
    for path, directory, file_name in entries:
        name = file_name.lower()
        is_model_name = name.endswith(".gguf") or directory in model_directories
        if directory in adapter_directories:
            if directory not in weight_directories:  # The weights have a misleading name.
                is_ignored = bool(_STANDARD_FILE.fullmatch(name))
            elif _is_trainer_state_name(name):
                is_ignored = not include_trainer_state
            else:
                is_ignored = _is_non_weight_name(name)
            (result.ignored if is_ignored else result.candidates).append(path)
        elif _is_non_weight_name(name):
            result.ignored.append(path)
        elif directory in indexed_directories and _SHARD.fullmatch(name):
            result.skipped[path] = SkipReason(SkipCode.CHECKPOINT, "it is a shard of a whole model")
        elif reason := _get_format_skip_reason(name):
            result.skipped[path] = reason
        elif not (name.endswith(WEIGHT_SUFFIXES) or _RENAMED_WEIGHTS.search(name)):
            result.ignored.append(path)
        elif skip_likely_models and is_model_name and not has_adapter_name(name):
            result.skipped[path] = _LIKELY_MODEL_REASON
        else:
            result.candidates.append(path)
    return result


def has_weights_name(file_name: str) -> bool:
    """Return whether `file_name` has one of WEIGHT_SUFFIXES and is not a trainer's state."""
    return file_name.lower().endswith(WEIGHT_SUFFIXES) and not _is_trainer_state_name(file_name)


def has_adapter_name(path: str) -> bool:
    """Return whether the file name in `path` is one that trainers give to adapters."""
    return bool(_ADAPTER_NAME.search(path.rpartition("/")[2].lower()))


def is_small_trainer_state(path: str, size: int) -> bool:
    """Return whether `path` is named as trainer state, and `size` is too small for an adapter."""
    return size < _MAX_SMALL_STATE_BYTES and _is_trainer_state_name(PurePosixPath(path).name)


def may_contain_weights(path: str, reason: SkipReason) -> bool:
    """Return whether the file at `path`, which was read and skipped for `reason`, is untested."""
    name = PurePosixPath(path).name
    if reason.code == SkipCode.NO_LORA_FACTORS:
        return not _is_trainer_state_name(name)
    return reason.code != SkipCode.NOT_WEIGHTS or has_weights_name(name)


def get_config_path(weights_path: str) -> str:
    return str(PurePosixPath(weights_path).with_name(CONFIG_FILE))


def _get_extension(name: str) -> str:
    return name.rpartition(".")[2] if "." in name else ""


def _is_trainer_state_name(name: str) -> bool:
    return bool(_TRAINER_STATE.fullmatch(name.lower()))


def _is_non_weight_name(name: str) -> bool:
    if _STANDARD_FILE.fullmatch(name) or _is_trainer_state_name(name):
        return True
    is_renamed = _RENAMED_WEIGHTS.search(name) and not _INDEX.fullmatch(name)
    return not is_renamed and bool(_NON_WEIGHT_EXTENSION.fullmatch(_get_extension(name)))


def _get_format_skip_reason(name: str) -> SkipReason | None:
    if name.endswith(WEIGHT_SUFFIXES):
        return None
    extension = _get_extension(name)
    if _ARCHIVE_EXTENSION.fullmatch(extension) or _SPLIT_ARCHIVE.search(name):
        return SkipReason(SkipCode.ARCHIVE, "it is an archive, whose members are not read")
    if _OTHER_FORMAT_EXTENSION.fullmatch(extension):
        return SkipReason(SkipCode.UNSUPPORTED, f"weights in .{extension} files are not read")
    return None
