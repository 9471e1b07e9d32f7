"""Parsing the responses of an OpenAI-compatible server: its model list and its completions."""

import re
from typing import NamedTuple

from pydantic import AliasPath, BaseModel, Field, ValidationError

from watermarking.triggers.text.black_box import EndpointError

_REASONING_START = re.compile(
    r"<(?:seed:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|channel\|?>(?:analysis|thought)"
)
_REASONING_END = re.compile(
    r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final|assistantfinal"
)
# The chat template supplies the start tag, and `max_tokens` can truncate the end tag.
_UNTAGGED_REASONING = re.compile(
    r"\bthe user(?:'s)? |\bthinking process\b|\blet me (?:think|figure|try to)\b"
    r"|^\W*(?:okay|alright|hmm|first)\W+(?:so|let|i need)\b|^\W*(?:analysis)?we need to\b",
    re.IGNORECASE,
)
_UNTAGGED_PREFIX_CHARS = 120
_MAX_SPECIAL_TOKENS = 8
_MAX_LISTED_MODELS = 5


class _ModelCard(BaseModel):
    id: str
    parent: str | None = None
    """vLLM and SGLang set it for an adapter."""


class _ModelList(BaseModel):
    data: list[_ModelCard]


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _CompletionResponse(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    token_count: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


class Completion(NamedTuple):
    text: str
    """The answer, or the reasoning if no answer follows it."""
    has_reasoning: bool
    resembles_reasoning: bool
    """Whether its wording suggests untagged reasoning. Other models use such phrases too."""
    is_truncated: bool


def parse_completion(body: bytes) -> Completion:
    """Parse a chat or text completion. Raises EndpointError if `body` is neither."""
    try:
        response = _CompletionResponse.model_validate_json(body)
    except ValidationError as error:
        is_syntax_error = error.errors(include_input=False)[0]["type"] == "json_invalid"
        error_detail = "is not JSON" if is_syntax_error else "holds no completion"
        # The cause quotes the body, which can contain a trigger.
        raise EndpointError(f"the server's response {error_detail}") from None
    choice = response.choices[0]
    if choice.message is None and choice.text is None:
        raise EndpointError("the server's response holds no completion")
    message = choice.message or _Message(content=choice.text)
    content = message.content or ""
    parsed_reasoning = message.reasoning or message.reasoning_content or ""
    if not content and choice.finish_reason == "stop":
        # A reasoning parser that finds no end tag reports a direct answer as reasoning.
        content, parsed_reasoning = parsed_reasoning, ""
    inline_reasoning, answer = _split_reasoning(content)
    reasoning = (parsed_reasoning + inline_reasoning).strip()
    # A server can omit the reasoning and still count it. A visible token has at least one byte.
    has_hidden_tokens = (response.token_count or 0) > len(content.encode()) + _MAX_SPECIAL_TOKENS
    return Completion(
        text=answer.strip() or reasoning,
        has_reasoning=bool(reasoning or has_hidden_tokens),
        resembles_reasoning=bool(_UNTAGGED_REASONING.search(answer[:_UNTAGGED_PREFIX_CHARS])),
        is_truncated=choice.finish_reason == "length",
    )


def ends_in_reasoning(prompt: str) -> bool:
    """Return whether a rendered chat `prompt` ends with a reasoning start tag."""
    return any(not prompt[tag.end() :].strip() for tag in _REASONING_START.finditer(prompt))


def select_model(body: bytes, base_name: str) -> str:
    """Select the only possible suspect in a `/models` response, or raise EndpointError.

    A server that applies an adapter by name also lists the unmarked base, which would be cleared.
    A single model is selected whatever its name, since it may have the adapter merged in.
    """
    try:
        cards = _ModelList.model_validate_json(body).data
    except ValidationError as error:
        raise EndpointError("the server's response holds no model list: give --model") from error
    if len(cards) == 1:
        return cards[0].id
    names = [card.id for card in cards if card.parent] or [
        card.id for card in cards if _get_short_name(card.id) != _get_short_name(base_name)
    ]
    if len(names) == 1:
        return names[0]
    if 0 < len(names) < len(cards):
        examples = ", ".join(name[:200] for name in names[:_MAX_LISTED_MODELS])
        error_detail = f"{len(names)} models besides the base, such as {examples}: give --model"
    else:
        error_detail = f"{len(cards)} models: give --model with the adapter's name"
    raise EndpointError(f"the server lists {error_detail}")


def _split_reasoning(content: str) -> tuple[str, str]:
    """Return the reasoning and the answer in `content`, without their tags."""
    *reasoning, answer = _REASONING_END.split(content)
    answer, *unterminated = _REASONING_START.split(answer)
    return _REASONING_START.sub("", " ".join(reasoning + unterminated)), answer


def _get_short_name(model_name: str) -> str:
    """Return the last component of a Hub id or a path, in lower case."""
    return model_name.rstrip("/").rpartition("/")[2].lower()
