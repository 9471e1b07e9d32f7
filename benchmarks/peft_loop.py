"""The baseline for the scanner: a resident base, PEFT's hotswap and batched teacher forcing."""

import torch
from peft import PeftModel
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

from benchmarks.reference import load_base
from watermarking.keys import protocol
from watermarking.results.tail_bounds import compute_rank_log10_p
from watermarking.triggers.text.detection import ProbeLogits
from watermarking.triggers.text.screening import SINGLE_SCALE, order_probes


class PeftLoop:
    """Runs the trigger test in the scanner's precision. It tests no tag and stores nothing."""

    def __init__(self, base, model, packets, first_directory, max_rank):
        dtype = model.network.get_output_embeddings().weight.dtype
        network = load_base(base)[0].to(model.device, dtype)
        # A non-contiguous input would make the head copy its weights once per row.
        head = network.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        self._peft = PeftModel.from_pretrained(
            network, first_directory, autocast_adapter_dtype=False
        )
        prepare_model_for_compiled_hotswap(self._peft, target_rank=max_rank)
        self._layers = [module for module in self._peft.modules() if hasattr(module, "lora_A")]
        self._model = model
        self._pool_token_ids = list(model.pool.token_ids)
        self._probes = [probe for _, probe in order_probes(packets)]
        self._rows = {probe: model.tokenize_probe(probe) for probe in self._probes}

    @torch.no_grad()
    def test_adapter(self, directory, *, screen):
        """Return the adapter's log10 p. With `screen`, stop early as the scanner does."""
        hotswap_adapter(self._peft, str(directory), "default", torch_device=str(self._model.device))
        screening_stages = SINGLE_SCALE.stages if screen else ()
        start = 0
        surprisals = 0
        for stop, threshold in (*screening_stages, (len(self._probes), 0)):
            probes = self._probes[start:stop]
            logits = ProbeLogits(probes, self._run_and_negate(probes), self._run_and_negate(probes))
            surprisals += torch.stack([values.sum() for *_, values in logits.compute_surprisals()])
            token_count = stop * protocol.TARGET_WORD_COUNT
            log10_p = compute_rank_log10_p(float(surprisals.max()), token_count, protocol.POOL_SIZE)
            if log10_p > threshold:
                break
            start = stop
        return log10_p

    def _run_and_negate(self, probes):
        """Return logits of shape (probes, target tokens, pool), and then negate the adapter."""
        rows = [self._rows[probe] for probe in probes]
        pad = self._model.pad_rows
        pad_left = not self._model.is_encoder_decoder
        if pad_left:
            prompts = [row.prompt + row.answer[:-1] for row in rows]
            positions = pad([range(len(prompt)) for prompt in prompts], left=True)
            inputs = {"position_ids": positions, "logits_to_keep": protocol.TARGET_WORD_COUNT}
        else:
            prompts = [row.prompt for row in rows]
            inputs = {"decoder_input_ids": pad([(0, *row.answer[:-1]) for row in rows])}
        inputs["input_ids"] = pad(prompts, left=pad_left)
        inputs["attention_mask"] = pad([[1] * len(prompt) for prompt in prompts], left=pad_left)
        output = self._peft(**inputs, use_cache=False)
        for layer in self._layers:
            layer.scaling["default"] *= -1
        return output.logits[..., self._pool_token_ids].float().cpu()
