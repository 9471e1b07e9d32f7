"""Loading a base model for a device and a precision. No remote code ever runs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from watermarking.checkpoints.hub_kernels import block_hub_kernels
from watermarking.errors import BaseModelError, format_error
from watermarking.models.basefiles import BaseFiles
from watermarking.models.devices import resolve_device, uses_bfloat16
from watermarking.models.diffusion import families as pipeline_files
from watermarking.models.diffusion.families import T5_ENCODER, StableDiffusion
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.runtime import Runtime
from watermarking.models.text.model import OutputHead, TextModel
from watermarking.models.text.vocabulary import load_tokenizer
from watermarking.progress import report_progress

Model = TextModel | DiffusionModel
_MAX_PARAMETERS_PER_BYTE = 4
"""Twice the density of 4-bit weights, to allow for tied weights."""


def load_model(files: BaseFiles, runtime: Runtime | None = None) -> Model:
    """Load the text model or diffusion pipeline in `files`, with frozen weights."""
    report_progress(f"Loading {files.identity.name}", transient=True)
    runtime = runtime or Runtime()
    device = resolve_device(runtime.device)
    dtype = torch.bfloat16 if uses_bfloat16(runtime) else torch.float32
    with block_hub_kernels():
        if pipeline_files.MODEL_INDEX_FILE not in files.paths:
            return _load_text_model(files, runtime, device, dtype)
        if runtime.precision == "4bit":
            raise BaseModelError("4-bit precision is for text models only")
        with _open_base(files) as directory:
            family = _load_pipeline(directory, device, dtype)
            return DiffusionModel(family, files.identity, runtime.gradient_checkpointing)


def _load_text_model(
    files: BaseFiles, runtime: Runtime, device: torch.device, dtype: torch.dtype
) -> TextModel:
    options: dict[str, Any] = {"dtype": dtype, "device_map": device}
    if device.type == "cpu":
        options["attn_implementation"] = "eager"  # Fused attention is slower on short CPU rows.
    if runtime.precision == "4bit":
        if find_spec("bitsandbytes") is None:
            raise BaseModelError("4-bit bases need bitsandbytes: install the `4bit` extra")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    with _open_base(files) as directory:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        loader: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        elif config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            raise BaseModelError("it is an encoder, and a mark needs a model that generates text")
        build = partial(loader.from_config, config, trust_remote_code=False)
        network = _load_network(loader, directory, build, trust_remote_code=False, **options)
        tokenizer = load_tokenizer(directory)
    network.set_output_embeddings(OutputHead(network.get_output_embeddings()))
    for name, module in list(network.named_modules()):
        if isinstance(
            module, NewGELUActivation
        ):  # The same function, in one kernel instead of eight.
            network.set_submodule(name, nn.GELU("tanh"))
        # bitsandbytes would repack such a layer, on its first use, for inference alone.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    if dtype == torch.bfloat16:
        _upcast_residual_stream(network)
    return TextModel(network, tokenizer, files.identity, dtype, runtime.gradient_checkpointing)


@contextmanager
def _open_base(files: BaseFiles) -> Iterator[Path]:
    with files.isolate_files() as directory:
        try:
            yield directory
        except Exception as error:  # The libraries have no common exception class.
            cause = format_error(error).replace(str(directory), files.identity.name)
            raise BaseModelError(f"cannot load {files.identity.name}: {cause}") from error


def _upcast_residual_stream(network: nn.Module) -> None:
    """Keep the residual stream and norms in float32, with only matrix products in bfloat16."""
    for module in network.modules():
        if not isinstance(module, nn.Linear | Conv1D | OutputHead):
            for parameter in module.parameters(recurse=False):
                if parameter.ndim == 1 or isinstance(module, nn.Embedding):
                    parameter.data = parameter.data.float()


def _load_pipeline(directory: Path, device: torch.device, dtype: torch.dtype) -> StableDiffusion:
    """Assemble a pipeline. `from_pretrained` would import any class that model_index.json names."""
    import diffusers  # It takes seconds to import, and a text model does not need it.

    index_path = directory / pipeline_files.MODEL_INDEX_FILE
    family, (denoiser, vae, *encoders) = pipeline_files.read_index(index_path)
    index = json.loads(index_path.read_bytes())
    parts = family.options | {flag: bool(index.get(flag, True)) for flag in family.index_flags}
    config = json.loads((directory / pipeline_files.SCHEDULER_CONFIG).read_bytes())
    scheduler = str(config.get("_class_name"))
    if not (scheduler.endswith("Scheduler") and scheduler in dir(diffusers.schedulers)):
        raise BaseModelError(f"its scheduler {scheduler[:80]} is not a diffusers class")
    parts["scheduler"] = getattr(diffusers.schedulers, scheduler).from_config(config)
    for name, class_name in ((denoiser, family.denoiser_class), (vae, "AutoencoderKL")):
        loader = getattr(diffusers, class_name)
        parts[name] = _load_component(loader, directory / name, torch_dtype=dtype).to(device)
    for name, class_name in zip(encoders, family.encoder_classes, strict=False):
        loader = getattr(transformers, class_name)
        options = {"dtype": dtype, "attn_implementation": "eager"}
        parts[name] = _load_component(loader, directory / name, **options).to(device)
        is_t5 = class_name == T5_ENCODER
        loader = transformers.T5Tokenizer if is_t5 else transformers.CLIPTokenizer
        tokenizer = str(pipeline_files.get_tokenizer_name(name))
        parts[tokenizer] = loader.from_pretrained(directory / tokenizer, trust_remote_code=False)
    return family(parts)


def _load_component(loader: Any, directory: Path, **options: Any) -> Any:
    config = json.loads((directory / "config.json").read_bytes())
    if "quantization_config" in config:
        raise BaseModelError(f"its {directory.name} is quantized, which is not supported")
    variant = pipeline_files.HALF_VARIANT
    options["variant"] = variant if any(directory.glob(f"*.{variant}.safetensors")) else None
    options["use_safetensors"] = any(directory.glob("*.safetensors"))
    if issubclass(loader, transformers.PreTrainedModel):
        build = partial(loader, loader.config_class.from_dict(config))
    else:
        build = partial(loader.from_config, config)
    return _load_network(loader, directory, build, **options)


def _load_network(loader: Any, directory: Path, build: Callable[[], Any], **options: Any) -> Any:
    """Load a frozen network. `loader` alone would initialize missing weights of any size."""
    with torch.device("meta"):
        meta_network = build()
    value_count = sum(map(torch.numel, (*meta_network.parameters(), *meta_network.buffers())))
    stored_bytes = sum(path.stat().st_size for path in directory.iterdir() if path.is_file())
    if value_count > _MAX_PARAMETERS_PER_BYTE * stored_bytes:
        raise BaseModelError("its config describes a far larger network than its files hold")
    network, report = loader.from_pretrained(directory, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise BaseModelError(f"its files lack {len(missing)} weights, such as {min(missing)}")
    return network.eval().requires_grad_(False)
