"""Testing a model that is available only through an OpenAI-compatible API."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from scanner.http import DeadlineExceededError, HttpError, ResponseTooLargeError, send_request
from scanner.settings import Settings
from scanner.sources.huggingface.client import create_base_client
from scanner.suspects import completions
from watermarking.errors import BaseModelError, KeyFileError, OptionError
from watermarking.keys.key import Key, Release
from watermarking.models.text.vocabulary import load_pinned_vocabulary, render_chat_prompt
from watermarking.results.verdicts import (
    Finding,
    ReleaseResult,
    compute_verdict,
    create_untested_finding,
)
from watermarking.triggers.text.black_box import (
    MAX_COMPLETION_TOKENS,
    EndpointError,
    query_endpoint,
)

MAX_RESPONSE_BYTES = 2**22
_RETRY_WAITS = (1.0, 4.0, 15.0)

_TEMPLATE_FIELD = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}
_EFFORT_FIELD = {"reasoning_effort": "none"}
_NO_FIELD: dict[str, object] = {}
_REASONING_OPTIONS = (_TEMPLATE_FIELD | _EFFORT_FIELD, _TEMPLATE_FIELD, _EFFORT_FIELD, _NO_FIELD)
"""Request fields that disable reasoning, in the order tried. Servers reject either or both."""
_REJECTION_STATUSES = (400, 422, 500)
"""llama.cpp responds with 500 if the chat template raises an exception for a field's value."""

_CONTROL_PROMPT = "What is the capital of France? Answer with one word."
_CONTROL_ANSWER = re.compile(r"\W*(?:the capital of france is\W*)?paris\b", re.IGNORECASE)
_CONTROL_MAX_TOKENS = 128
_REASONING_MESSAGE = (
    "the served model reasons before it answers, even with reasoning disabled, "
    f"so its first {MAX_COMPLETION_TOKENS} tokens hold no words of an answer"
)


class EndpointResult(NamedTuple):
    finding: Finding
    query_count: int = 0
    release: int | None = None
    exposed_packets: tuple[int, ...] = ()
    """The indexes of the packets whose triggers were sent to the server."""


class _RejectedRequestError(EndpointError):
    """The server's status code suggests that it does not accept a field of the request."""


class EndpointClient:
    """A client that follows no redirect, so that triggers and the API key go only to `url`."""

    def __init__(self, settings: Settings, url: str, model: str | None) -> None:
        try:
            parsed_url = httpx2.URL(url)
        except httpx2.InvalidURL:
            parsed_url = httpx2.URL()
        if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
            raise OptionError("an endpoint starts with http:// or https:// and names a host")
        if parsed_url.userinfo or parsed_url.query:
            raise OptionError("an endpoint takes no login or query: set LORAGUARD_ENDPOINT_KEY")
        path = parsed_url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        api_key = settings.endpoint_key and settings.endpoint_key.get_secret_value()
        self._base_url = parsed_url.copy_with(path=f"{path or '/v1'}/")
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._settings = settings
        self._model = model
        self._is_chat = False
        self._can_reason = False
        self._expects_reasoning = False
        self._options: Mapping[str, Any] = {}
        self._has_detected_reasoning = False
        """Whether a completion began with unexpected reasoning, and so cannot clear the model."""

    def examine_release(
        self, key: Key, release: Release, max_queries: int, secret_packets: frozenset[int]
    ) -> EndpointResult:
        """Query the endpoint with at most `max_queries` triggers of `secret_packets`."""
        # Start from the last packet, since reports disclose packets from the first.
        all_packets = reversed(key.derive_packets(release))
        packets = [packet for packet in all_packets if packet.index in secret_packets]
        if not packets:
            message = f"every packet of release {release.number} has been disclosed"
            return EndpointResult(create_untested_finding(message))
        triggers = packets[0].triggers
        hub_client = create_base_client(self._settings)
        base_location = self._settings.bases.get(triggers.base.name)
        try:
            pool, tokenizer = load_pinned_vocabulary(triggers, hub_client, base_location)
            self._prepare_requests(triggers.base.name, tokenizer)
        except (BaseModelError, EndpointError) as error:
            return EndpointResult(create_untested_finding(str(error)))
        result, query_count, exposed_packets = query_endpoint(
            self._request_completion, pool.words, packets, max_queries
        )
        if self._has_detected_reasoning:
            result = result.model_copy(update={"skip_message": _REASONING_MESSAGE})
        finding = compute_verdict([ReleaseResult(release=release.number, result=result)])
        return EndpointResult(finding, query_count, release.number, tuple(exposed_packets))

    def _prepare_requests(self, base_name: str, tokenizer: PreTrainedTokenizerBase) -> None:
        """Select the model and the request fields, without sending any trigger.

        Raises EndpointError if the served model could not show a mark of the base `base_name`.
        """
        if self._model is None:
            self._model = completions.select_model(self._send_request("models"), base_name)
        self._is_chat = bool(tokenizer.chat_template)
        if self._is_chat:
            # A template can open a reasoning block even with thinking disabled. A mark is trained
            # through that template, so its targets are then the first tokens of the reasoning.
            with suppress(TemplateError):
                prompt = render_chat_prompt(tokenizer, _CONTROL_PROMPT)
                self._expects_reasoning = completions.ends_in_reasoning(prompt)
            self._can_reason = "think" in str(tokenizer.chat_template).lower()
            self._select_options()

    def _request_completion(self, prompt: str) -> str:
        completion = self._send_prompt(prompt, MAX_COMPLETION_TOKENS)
        # A model can answer the control prompt directly and still reason about others.
        if self._is_chat and self._is_reasoning(completion) and not self._expects_reasoning:
            self._has_detected_reasoning = True
        return completion.text

    def _is_reasoning(self, completion: completions.Completion) -> bool:
        return completion.has_reasoning or (self._can_reason and completion.resembles_reasoning)

    def _select_options(self) -> None:
        """Select the first of _REASONING_OPTIONS under which the control prompt gets its answer."""
        rejections = []
        for options in _REASONING_OPTIONS:
            self._options = options
            try:
                completion = self._send_prompt(_CONTROL_PROMPT, _CONTROL_MAX_TOKENS)
            except _RejectedRequestError as error:
                rejections.append(error)
                continue
            is_unanswered = completion.is_truncated and not _CONTROL_ANSWER.match(completion.text)
            is_reasoning = self._is_reasoning(completion) or (self._can_reason and is_unanswered)
            if self._expects_reasoning or not is_reasoning:
                return
        if len(rejections) == len(_REASONING_OPTIONS):
            raise rejections[-1]
        raise EndpointError(_REASONING_MESSAGE)

    def _send_prompt(self, prompt: str, max_tokens: int) -> completions.Completion:
        body = {"model": self._model, "max_tokens": max_tokens, "temperature": 0, **self._options}
        if self._is_chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        path = "chat/completions" if self._is_chat else "completions"
        return completions.parse_completion(self._send_request(path, body))

    def _send_request(self, path: str, body: Mapping[str, object] | None = None) -> bytes:
        timeout = self._settings.timeout_seconds
        try:
            response = send_request(
                "POST" if body else "GET",
                self._base_url.join(path),
                timeout=timeout,
                max_bytes=MAX_RESPONSE_BYTES,
                headers=self._headers,
                json=body,
                retry_waits=_RETRY_WAITS,
            )
        except DeadlineExceededError as error:
            raise EndpointError(f"the server took over {timeout:.0f} seconds") from error
        except ResponseTooLargeError as error:
            raise EndpointError("the server's response is too long") from error
        except HttpError as error:
            raise EndpointError(f"the server could not be reached ({error})") from error
        if response.is_success:
            return response.content
        # An error's body may quote the trigger, so it is never printed.
        is_rejected = response.status_code in _REJECTION_STATUSES
        error_type = _RejectedRequestError if is_rejected else EndpointError
        raise error_type(f"the server responded to /{path} with {response.status_code}")


def select_text_release(key: Key, number: int | None) -> Release:
    """Return release `number`, by default the latest with triggers for a text model."""
    if number is not None and not 1 <= number <= len(key.releases):
        raise KeyFileError(f"the key has no release {number}: its latest is {len(key.releases)}")
    for release in reversed(key.releases):
        has_text_triggers = release.triggers and release.triggers.kind == "text"
        if has_text_triggers and number in (None, release.number):
            return release
    subject = "the key" if number is None else f"release {number}"
    raise KeyFileError(f"{subject} has no triggers for a text model, and an endpoint needs them")
