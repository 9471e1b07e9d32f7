"""The adapter dialects. To add one, subclass `Dialect` and list it in DIALECTS."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, FiniteFloat

from watermarking.containers.gguf import GgufFile
from watermarking.containers.limits import translate_parse_errors
from watermarking.containers.source import TensorSource
from watermarking.dialects.adapter_file import StoredUpdate
from watermarking.dialects.name_tables import GgufSettings, create_name_translator
from watermarking.dialects.peft.config import PeftSettings, parse_config
from watermarking.dialects.peft.names import PREFIX
from watermarking.errors import AdapterError, SkipCode
from watermarking.module_names import MAX_ALIASES, normalize_module_name

Modules = dict[str, StoredUpdate]
Updates = list[StoredUpdate]
# ComfyUI, OneTrainer and ai-toolkit also use these prefixes.
_KOHYA_PREFIXES = (
    (re.compile(r"^(?:lora_unet_|lycoris_|(?:model\.)?diffusion_model\.)"), "unet."),
    (re.compile(r"^lora_transformer_"), "transformer."),
    (re.compile(r"^(?:lora_te1?_|text_encoders\.clip_[lh]\.transformer\.)"), "text_encoder."),
    (re.compile(r"^(?:lora_te2_|text_encoders\.clip_g\.transformer\.)"), "text_encoder_2."),
    (re.compile(r"^(?:lora_te3_|text_encoders\.t5xxl\.transformer\.)"), "text_encoder_3."),
)
DIFFUSERS_HEADER_FIELD = "lora_adapter_metadata"
_COMPONENT_PREFIX = re.compile(r"(unet|transformer|text_encoder(?:_\d)?)\.", re.ASCII)
_PIPELINE_MODULE = re.compile(r"unet\.|text_encoder|transformer\.(?:\w*blocks|\w*embed)")
_PROCESSOR = re.compile(r"(?:\.processor)?\.to_(q|k|v|out)$")


class ConfiguredModules(NamedTuple):
    modules: Modules
    skip_messages: Sequence[str] = ()
    settings: PeftSettings | None = None
    inactive: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Dialect:
    """Interprets one file. The defaults accept any known names, and scales in the header."""

    name: ClassVar[str]
    source: TensorSource
    updates: Updates
    config: bytes | None
    """The `adapter_config.json` in the file's directory, whether or not it applies."""

    @property
    def tensor_names(self) -> list[str]:
        return [name for update in self.updates for name in update.tensor_names.values()]

    def is_match(self) -> bool:
        raise NotImplementedError

    def index_modules(self) -> Modules:
        """Return the updates by their module names in transformers or diffusers."""
        prefixes = (_normalize_component_prefix(update.module_prefix) for update in self.updates)
        names = list(map(_translate_processor_name, prefixes))
        translate = create_name_translator(names)
        modules: Modules = {}
        alias_counts = Counter[str]()
        for name, update in zip(names, self.updates, strict=True):
            for part, rows in translate(name, update.shape).items():
                alias_counts[normalize_module_name(part)] += 1
                if alias_counts[normalize_module_name(part)] <= MAX_ALIASES:
                    while part in modules:
                        part = f"model.{part}"  # An alias with the same normalized name.
                    modules[part] = replace(update, rows=rows) if rows else update
        return modules

    def apply_config(self, modules: Modules) -> ConfiguredModules:
        """Set the scales of `modules`. Raises AdapterError if the config is invalid."""
        messages = []
        for prefix, values in parse_header_options(self.source).items():
            with translate_parse_errors(self.source.name):
                settings = PeftSettings.model_validate(values)
            modules = _apply_scales(modules, prefix, settings)
            messages += settings.list_unsupported_options()
        return ConfiguredModules(modules, messages, inactive=_find_inactive_modules(modules, None))


class GgufDialect(Dialect):
    name = "gguf"

    def is_match(self) -> bool:
        return isinstance(self.source, GgufFile)

    def index_modules(self) -> Modules:
        settings = GgufSettings(self.source.metadata)
        modules = {}
        for update in self.updates:
            if name := settings.translate_name(update.module_prefix):
                scale = settings.alpha / (update.decomposition.rank or 1) if settings.alpha else 1.0
                interleaved = settings.is_interleaved(name)
                modules[name] = replace(update, configured_scale=scale, is_interleaved=interleaved)
        if not modules:
            example = self.updates[0].module_prefix[:200]
            message = f"no module of the GGUF file is known, such as {example}"
            raise AdapterError(message, code=SkipCode.UNSUPPORTED)
        return modules


class _MlxParameters(BaseModel):
    scale: FiniteFloat = 20.0
    """Some configs also list an alpha, which MLX ignores."""


class _MlxSettings(BaseModel):
    lora_parameters: _MlxParameters = _MlxParameters()


class MlxDialect(Dialect):
    name = "mlx"

    def is_match(self) -> bool:
        return all("a" in update.tensor_names for update in self.updates)

    def apply_config(self, modules: Modules) -> ConfiguredModules:
        scale = parse_config(_MlxSettings, self.config or b"{}").lora_parameters.scale
        scaled = {name: replace(update, configured_scale=scale) for name, update in modules.items()}
        return ConfiguredModules(scaled)


class PeftDialect(Dialect):
    name = "peft"

    def is_match(self) -> bool:
        has_prefix = any(name.startswith(PREFIX) for name in self.tensor_names)
        return has_prefix and self.config is not None

    def apply_config(self, modules: Modules) -> ConfiguredModules:
        if self.config is None:
            return super().apply_config(modules)
        settings = parse_config(PeftSettings, self.config)
        inactive = _find_inactive_modules(modules, settings)
        scaled = _apply_scales(modules, "", settings)
        return ConfiguredModules(scaled, settings.list_unsupported_options(), settings, inactive)


class KohyaDialect(Dialect):
    name = "kohya"

    def is_match(self) -> bool:
        return any(
            _normalize_component_prefix(update.module_prefix) != update.module_prefix
            or "alpha" in update.tensor_names
            for update in self.updates
        )


class DiffusersDialect(Dialect):
    name = "diffusers"

    def is_match(self) -> bool:
        return (
            DIFFUSERS_HEADER_FIELD in self.source.metadata
            or all(name.endswith((".down.weight", ".up.weight")) for name in self.tensor_names)
            # A pipeline's loaders ignore adapter_config.json.
            or all(_PIPELINE_MODULE.match(update.module_prefix) for update in self.updates)
        )


DIALECTS = (GgufDialect, MlxDialect, PeftDialect, KohyaDialect, DiffusersDialect)


def detect_dialect(source: TensorSource, updates: Updates, config: bytes | None) -> Dialect:
    """Return the first of DIALECTS that matches, or else PEFT."""
    for dialect_class in DIALECTS:
        if (dialect := dialect_class(source, updates, config)).is_match():
            return dialect
    return PeftDialect(source, updates, config)


def _apply_scales(modules: Modules, prefix: str, settings: PeftSettings) -> Modules:
    """Scale the modules under `prefix`. `settings` overrides any alpha tensor."""
    paths = {
        name: update.module_prefix.removeprefix(prefix)
        for name, update in modules.items()
        if update.module_prefix.startswith(prefix)
    }
    ranks = {paths[name]: modules[name].decomposition.rank for name in reversed(paths)}
    scales = settings.compute_scales(ranks)
    scaled = dict(modules)
    for name, path in paths.items():
        update = modules[name]
        factor_names = {role: update.tensor_names[role] for role in update.decomposition.roles}
        scaled[name] = replace(update, tensor_names=factor_names, configured_scale=scales[path])
    return scaled


def _find_inactive_modules(modules: Modules, settings: PeftSettings | None) -> frozenset[str]:
    """Return the modules that PEFT would skip. Noise in one could mask a mark at no cost."""
    prefixes = {update.module_prefix for update in modules.values()}
    targets = settings.select_target_modules(prefixes) if settings else prefixes
    standard = [name for name, update in modules.items() if update.is_standard]
    active = {name for name in standard if modules[name].module_prefix in targets}
    # If PEFT would apply nothing, the file is meant for a loader that uses only the tensor names.
    return frozenset(modules.keys() - active if active else ())


def _normalize_component_prefix(name: str) -> str:
    """Replace the component prefix with diffusers'. Later underscores are ambiguous and remain."""
    for prefix, component in _KOHYA_PREFIXES:
        if match := prefix.match(name):
            return component + name[match.end() :]
    return name


def _translate_processor_name(name: str) -> str:
    """Translate the attention processor names of diffusers' first format version."""
    match = _PROCESSOR.search(name)
    if match and name.startswith("text_encoder"):
        return f"{name[: match.start()]}.{match[1]}_proj"
    if match and ".processor." in name:
        return f"{name[: match.start()]}.to_{match[1].replace('out', 'out.0')}"
    return name


def parse_header_options(source: TensorSource) -> dict[str, dict[str, Any]]:
    """Return PEFT options by module prefix, which is empty for a model saved without a pipeline."""
    options: dict[str, dict[str, Any]] = defaultdict(dict)
    with translate_parse_errors(source.name):
        for field, value in json.loads(source.metadata.get(DIFFUSERS_HEADER_FIELD) or "{}").items():
            prefix = match[0] if (match := _COMPONENT_PREFIX.match(field)) else ""
            options[prefix][field.removeprefix(prefix)] = value
    return options
