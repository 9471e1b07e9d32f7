"""Encoder-decoder, decoder-only and chat models behind one teacher-forced call."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from watermarking.errors import BaseModelError
from watermarking.keys.packets import Probe
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.models.hooks import AdapterMixture, Modules, apply_mixture, enable_autocast
from watermarking.models.text.vocabulary import WordPool, build_word_pool, render_chat_prompt
from watermarking.records import Layout

Tokens = tuple[int, ...]

_QUERY_VALUE_NAMES = {"q", "v", "q_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value", "Wqkv"}


class OutputHead(nn.Module):
    """A replacement for a linear head that can be restricted to a subset of tokens.

    Logits often share a large offset (near -100 in GPT-2), at which bfloat16 cannot resolve
    their differences. So the offset is computed separately, in float32.
    """

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = head.out_features, head.in_features
        self._mean_row = head.weight.mean(dim=0, keepdim=True, dtype=torch.float32)
        self.weight = (head.weight - self._mean_row).to(head.weight.dtype)
        self.bias = head.bias
        self._restricted_weights: dict[tuple[int, ...], Tensor] = {}
        self._tokens: tuple[int, ...] | None = None

    @contextmanager
    def restrict_to_tokens(self, tokens: tuple[int, ...]) -> Iterator[None]:
        if tokens not in self._restricted_weights:
            self._restricted_weights[tokens] = self.weight[list(tokens)]
        self._tokens = tokens
        try:
            yield
        finally:
            self._tokens = None

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight if self._tokens is None else self._restricted_weights[self._tokens]
        logits = functional.linear(hidden.to(weight.dtype), weight)
        offset = (hidden.float() * self._mean_row).sum(dim=-1, keepdim=True)
        if self.bias is not None:
            offset = offset + (self.bias if self._tokens is None else self.bias[list(self._tokens)])
        return logits + offset


class TokenizedExample(NamedTuple):
    prompt: Tokens
    answer: Tokens


class TextModel:
    def __init__(
        self,
        network: transformers.PreTrainedModel,
        tokenizer: transformers.PreTrainedTokenizerBase,
        identity: BaseIdentity,
        dtype: torch.dtype = torch.float32,
        checkpointing: bool = False,
    ) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.identity = identity
        self.device: torch.device = network.device
        self.is_encoder_decoder = bool(network.config.is_encoder_decoder)
        self.is_chat = bool(tokenizer.chat_template) and not self.is_encoder_decoder
        self.layout: Layout = {
            name: shape
            for name, module in network.named_modules()
            if (shape := _get_module_shape(module))
        }
        self.modules: Modules = {name: network.get_submodule(name) for name in self.layout}
        self._head = network.get_output_embeddings()
        self.head_name = next(name for name in self.modules if self.modules[name] is self._head)
        has_final_bias = hasattr(network, "final_logits_bias")  # BART adds one after the head.
        self._can_restrict_head = isinstance(self._head, OutputHead) and not has_final_bias
        self._dtype = dtype
        layers = network.modules() if checkpointing else ()
        self._checkpointed = [
            layer for layer in layers if isinstance(layer, GradientCheckpointingLayer)
        ]

    @cached_property
    def pool(self) -> WordPool:
        return build_word_pool(self.tokenizer)

    def create_trigger_part(self, modules: Layout) -> TriggerPart:
        return TriggerPart(base=self.identity, pool=self.pool.digest, modules=modules)

    def get_attention_layout(self) -> Layout:
        """Return the modules that adapters most often update: attention's queries and values."""
        names = [name for name in self.layout if name.split(".")[-1] in _QUERY_VALUE_NAMES]
        if not names:
            raise BaseModelError(f"no attention modules were recognized in {self.identity.name}")
        return {name: self.layout[name] for name in names}

    def can_stack(self, modules: Iterable[str]) -> bool:
        """Return whether every row passes through all `modules` at every position."""
        return all(name in self._stackable_modules for name in modules)

    @cached_property
    def _stackable_modules(self) -> set[str]:
        linear = {name for name in self.modules if not isinstance(self.modules[name], nn.Embedding)}
        return {name for name in linear if name != self.head_name and ".experts." not in name}

    def get_head_dim(self, module: str) -> int | None:
        return getattr(self.network.get_submodule(module.rpartition(".")[0]), "head_dim", None)

    def has_module(self, name: str) -> bool:
        return name in dict(self.network.named_modules(remove_duplicate=False))

    def encode(self, prompt: str) -> Tokens:
        return tuple(self.tokenizer.encode(prompt, verbose=False))  # Callers truncate.

    def encode_chat(self, prompt: str, system: str | None = None) -> Tokens:
        try:
            text = render_chat_prompt(self.tokenizer, prompt, system)
        except TemplateError:
            if not system:
                raise
            return self.encode_chat(f"{system}\n\n{prompt}")  # Some templates have no system role.
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_user_prompt(self, prompt: str) -> Tokens:
        """Encode `prompt` with the chat template, if there is one."""
        return self.encode_chat(prompt) if self.is_chat else self.encode(prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True)).strip()

    def tokenize_probe(self, probe: Probe) -> TokenizedExample:
        """Tokenize `probe` as the trigger test runs it, with no template."""
        prompt = self.encode(self.pool.to_text(probe.trigger))
        return TokenizedExample(prompt, self.pool.to_tokens(probe.target))

    def compute_logits(
        self, rows: Sequence[TokenizedExample], mixture: AdapterMixture, *, pool_only: bool = False
    ) -> Tensor:
        """Compute the answers' logits: [rows, maximum answer length, vocabulary or pool size]."""
        with ExitStack() as stack:
            if self.is_encoder_decoder:
                start = self.network.generation_config.decoder_start_token_id
                inputs = self._pad_prompts([row.prompt for row in rows], left=False)
                inputs["decoder_input_ids"] = self.pad_rows(
                    [(start, *row.answer[:-1]) for row in rows]
                )
            else:
                # Padding on the right needs no mask, since nothing attends forward.
                inputs = {
                    "input_ids": self.pad_rows([row.prompt + row.answer[:-1] for row in rows])
                }
                spans = [(len(row.prompt) - 1, len(row.answer)) for row in rows]
                positions = self.pad_rows([range(start, start + count) for start, count in spans])
                hook = partial(_select_positions, positions)
                stack.enter_context(self._head.register_forward_pre_hook(hook))
            can_restrict = self._can_restrict_head and not mixture.updates_module(self.head_name)
            if pool_only and can_restrict:
                stack.enter_context(self._head.restrict_to_tokens(self.pool.token_ids))
            stack.enter_context(enable_autocast(self.device, self._dtype))
            stack.enter_context(apply_mixture(self.modules, mixture, self._checkpointed))
            logits: Tensor = self.network(**inputs, use_cache=False).logits.float()
        return logits[..., list(self.pool.token_ids)] if pool_only and not can_restrict else logits

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Tokens],
        mixture: AdapterMixture,
        length: int,
        *,
        sample: bool = False,
    ) -> list[Tokens]:
        """Generate answers of up to `length` tokens, including any end-of-text token."""
        eos_id = self.tokenizer.eos_token_id
        inputs = self._pad_prompts(prompts, left=not self.is_encoder_decoder)
        config = transformers.GenerationConfig(
            max_new_tokens=length, do_sample=False, eos_token_id=eos_id, pad_token_id=eos_id
        )
        inputs["logits_processor"] = transformers.LogitsProcessorList(
            [_sample_scores] if sample else []
        )
        with enable_autocast(self.device, self._dtype), apply_mixture(self.modules, mixture):
            output = self.network.generate(**inputs, generation_config=config)
        answers = output[:, 1 if self.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        rows = answers.tolist()
        return [tuple(row[: row.index(eos_id) + 1] if eos_id in row else row) for row in rows]

    def pad_rows(
        self, rows: Sequence[Sequence[int]], value: int = 0, *, left: bool = False
    ) -> Tensor:
        width = max(map(len, rows))
        fill = [value] * width
        padded = [[*fill[len(row) :], *row] if left else [*row, *fill[len(row) :]] for row in rows]
        return torch.tensor(padded, device=self.device)

    def _pad_prompts(self, prompts: Sequence[Tokens], *, left: bool) -> dict[str, Tensor]:
        mask = self.pad_rows([[1] * len(prompt) for prompt in prompts], left=left)
        return {"input_ids": self.pad_rows(prompts, left=left), "attention_mask": mask}


def _select_positions(positions: Tensor, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    """Pass the head only the `positions` [rows, answer length] that predict an answer token."""
    return (args[0].take_along_dim(positions[..., None], dim=1),)


def _sample_scores(_: Tensor, scores: Tensor) -> Tensor:
    """Return one-hot sampled scores. On a CPU, `torch.multinomial` is slower than the model."""
    cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
    token_ids = torch.searchsorted(cumulative, torch.rand_like(scores[:, :1]) * cumulative[:, -1:])
    return torch.zeros_like(scores).scatter_(1, token_ids.clamp(max=scores.shape[1] - 1), 1.0)


def _get_module_shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if isinstance(module, nn.Embedding):
        return module.embedding_dim, module.num_embeddings
    # This also covers quantized layers, OutputHead and PEFT's wrapper layers.
    outputs, inputs = (getattr(module, name, None) for name in ("out_features", "in_features"))
    return (outputs, inputs) if isinstance(outputs, int) and isinstance(inputs, int) else None
