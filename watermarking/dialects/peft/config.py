"""The options of `adapter_config.json` that determine how tensors are applied."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import regex
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from watermarking.containers.limits import MAX_CONFIG_BYTES
from watermarking.dialects.peft.names import CONFIG_FILE
from watermarking.errors import AdapterError, format_error

PATTERN_TIMEOUT_SECONDS = 2.0
_MAX_PATTERN_LENGTH = 20_000
_MAX_REPEATS = 1000
_PLAIN_PATTERN = regex.compile(r"\^?(?:[\w.-]|\\\.)+")
_RESTRUCTURING_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_BASE_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
_METHODS = ("LORA", "ADALORA", "LOHA", "LOKR")

Schema = TypeVar("Schema", bound=BaseModel)


class PatternMatcher:
    """Matches the untrusted regular expressions of a config, with one timeout for all of them."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + PATTERN_TIMEOUT_SECONDS

    def match_full(self, option: str, pattern: str, modules: Iterable[str]) -> list[str]:
        try:
            # Compiling has no timeout, and unrolls nested counted repeats.
            repeats = math.prod(map(int, regex.findall(r"\{0*([1-9]\d{0,9})", pattern)))
            if len(pattern) > _MAX_PATTERN_LENGTH or repeats > _MAX_REPEATS:
                raise TimeoutError
            self._get_timeout()
            fullmatch = regex.compile(pattern).fullmatch
            return [name for name in modules if fullmatch(name, timeout=self._get_timeout())]
        except (regex.error, RecursionError) as error:
            raise AdapterError(f"{option} holds an invalid regular expression") from error
        except TimeoutError as error:
            raise AdapterError(f"{option} takes too long to match") from error

    def match_suffix(self, option: str, pattern: str, modules: Iterable[str]) -> list[str]:
        """Return the `modules` whose path, or a dot-delimited suffix of it, matches `pattern`."""
        if _PLAIN_PATTERN.fullmatch(pattern[:_MAX_PATTERN_LENGTH]):
            # Per-module configs list every module, so filter by substring first.
            for part in regex.findall(r"[\w-]+", pattern[:_MAX_PATTERN_LENGTH]):
                if time.monotonic() > self._deadline:
                    break  # `match_full` raises the error.
                modules = [module for module in modules if part in module]
        return self.match_full(option, rf"(.*\.)?({pattern})", modules)

    def match_names(self, option: str, names: str | list[str], modules: Iterable[str]) -> set[str]:
        """Return the `modules` that match a regular expression, or any of a list of suffixes."""
        if isinstance(names, str):
            return set(self.match_full(option, names, modules))
        suffixes = set(names)
        return {module for module in modules if not suffixes.isdisjoint(_list_suffixes(module))}

    def resolve_values(self, option: str, values: Any, modules: Collection[str]) -> dict[str, Any]:
        resolved: dict[str, Any] = {}
        for pattern, value in (values or {}).items():
            for module in self.match_suffix(option, pattern, modules):
                resolved.setdefault(module, value)
        return resolved

    def _get_timeout(self) -> float:
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return remaining


class PeftSettings(BaseModel):
    """Other options are stored unvalidated, for `list_unsupported_options`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    peft_type: str | None = None
    base_model_name_or_path: str | None = None
    lora_alpha: FiniteFloat = 8
    alpha: FiniteFloat = 8
    """Used by LoHa and LoKr."""
    init_r: int = Field(default=12, ge=1, le=2**31)
    """Used by AdaLoRA."""
    r: Any = 8
    rank_pattern: dict[str, Any] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool | None = None
    init_lora_weights: Any = True
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def list_unsupported_options(self) -> list[str]:
        """Return a message per option under which the factors do not determine the update."""
        options = [name for name in _RESTRUCTURING_OPTIONS if getattr(self, name, None)]
        if str(self.init_lora_weights).lower().startswith(_BASE_REWRITING_INITS):
            options.append(f"init_lora_weights={str(self.init_lora_weights)[:40]}")
        if (self.peft_type or "LORA").upper() not in _METHODS:
            options.append(f"peft_type={str(self.peft_type)[:40]}")
        return [f"the PEFT option {option} is not supported" for option in options]

    def compute_scales(self, ranks: Mapping[str, int | None]) -> dict[str, float]:
        """Compute the scale of every module. The config supplies any rank that is None."""
        patterns = PatternMatcher()
        method = (self.peft_type or "LORA").upper()
        alpha = self.alpha if method in ("LOHA", "LOKR") else self.lora_alpha
        alphas = patterns.resolve_values("alpha_pattern", self.alpha_pattern, ranks)
        if method == "ADALORA":
            scale = (alpha if alpha > 0 else self.init_r) / (self.init_r + 1e-5)
            return dict.fromkeys(ranks, scale)
        unranked = [module for module, rank in ranks.items() if rank is None]
        rank_pattern = self.rank_pattern if unranked else None
        config_ranks = patterns.resolve_values("rank_pattern", rank_pattern, unranked)
        scales = {}
        for module, stored_rank in ranks.items():
            rank = stored_rank or config_ranks.get(module, self.r)
            if not isinstance(rank, int) or not 0 < rank < 2**31:
                raise AdapterError(f"the config gives {module[:200]} no usable rank")
            divisor = math.sqrt(rank) if self.use_rslora else rank
            scales[module] = alphas.get(module, alpha) / divisor
        return scales

    def select_target_modules(self, modules: Collection[str]) -> set[str]:
        """Return the modules that PEFT would adapt, following its `check_target_module_exists`."""
        patterns = PatternMatcher()
        targets = self.target_modules
        selected = set(modules)
        if targets and targets != "all-linear":
            selected = patterns.match_names("target_modules", targets, modules)
        if isinstance(targets, list) and self.layers_to_transform not in (None, []):
            selected &= {*targets, *self._match_layers(modules, patterns)}
        for saved in self.modules_to_save or ():
            selected -= set(patterns.match_suffix("modules_to_save", rf"{saved}(\..*)?", modules))
        excluded = patterns.match_names("exclude_modules", self.exclude_modules or [], modules)
        return selected - excluded

    def _match_layers(self, modules: Collection[str], patterns: PatternMatcher) -> list[str]:
        layers = self.layers_to_transform
        kinds = self.layers_pattern
        numbers = "|".join(map(str, layers if isinstance(layers, list) else [layers]))
        kind = "|".join([kinds] if isinstance(kinds, str) else kinds or ())
        # Without a pattern, the layer is the first number that follows two parts of the path.
        prefix = rf"(.*\.)?({kind})" if kind else r"(?>.*?\.[^.]*(?=\.\d+\.))"
        return patterns.match_full("layers_pattern", rf"{prefix}\.({numbers})\..*", modules)


def parse_config(schema: type[Schema], config: bytes) -> Schema:
    if len(config) > MAX_CONFIG_BYTES:
        raise AdapterError(f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        return schema.model_validate_json(config.decode("utf-8-sig"))
    except (ValidationError, UnicodeDecodeError) as error:
        raise AdapterError(f"{CONFIG_FILE} is damaged: {format_error(error)}") from error


def _list_suffixes(module: str) -> list[str]:
    return [module, *(module[index + 1 :] for index, char in enumerate(module) if char == ".")]
