"""Reading an owner's prompts from text, JSON, JSON Lines, CSV or TSV. Imports no torch."""

import csv
import json
from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from watermarking.errors import LoraGuardError

MAX_PROMPT_FILE_BYTES = 256 * 2**20
MIN_PROMPTS = 2
_PROMPT_FIELDS = ("prompt", "instruction", "input", "question", "text", "sentence")
_PROMPT_FIELD_LIST = ", ".join(_PROMPT_FIELDS)
_ANSWER_FIELDS = ("answer", "target", "output", "response", "completion")
_MAX_HEADER_LINE = 10


class PromptFileError(LoraGuardError):
    """A prompt file is unreadable or ambiguous."""


class Example(NamedTuple):
    """A prompt, with its expected answer if the file has one."""

    prompt: str
    answer: str = ""


def read_prompts(path: Path) -> list[str]:
    """Read the distinct prompts of `path`, in order."""
    return [example.prompt for example in read_examples(path)]


def read_examples(path: Path) -> list[Example]:
    """Read one example per distinct prompt, in order. The suffix of `path` selects the format."""
    examples: dict[str, Example] = {}
    try:
        if path.stat().st_size > MAX_PROMPT_FILE_BYTES:
            raise PromptFileError(f"it is over the limit of {MAX_PROMPT_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        for prompt, answer in _parse_examples(text, path.suffix.lower()):
            examples.setdefault(prompt.strip(), Example(prompt.strip(), answer.strip()))
    except OSError as error:
        raise PromptFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise PromptFileError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except csv.Error as error:
        message = f"{path}: a quote is unbalanced, or a cell is too long ({error})"
        raise PromptFileError(message) from error
    except (PromptFileError, RecursionError) as error:
        raise PromptFileError(f"{path}: {error}") from error
    examples.pop("", None)
    if len(examples) < MIN_PROMPTS:
        raise PromptFileError(f"{path} has fewer than {MIN_PROMPTS} distinct prompts")
    return list(examples.values())


def _parse_examples(text: str, suffix: str) -> Iterator[Example]:
    if suffix in (".csv", ".tsv"):
        yield from _parse_table(text)
    elif suffix == ".json":
        records = _decode_json(text, first_line=1)
        if not isinstance(records, list):
            raise PromptFileError("expected a JSON list of prompts")
        for number, record in enumerate(records, start=1):
            yield _parse_record(record, f"item {number}")
    elif suffix in (".jsonl", ".ndjson"):
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield _parse_record(_decode_json(line, number), f"line {number}")
    else:
        yield from map(Example, text.split("\n"))


def _decode_json(text: str, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise PromptFileError(f"line {line} is not valid JSON ({error.msg})") from error


def _parse_table(text: str) -> Iterator[Example]:
    header_line, delimiter, header = _find_header(text)
    body = "".join(text.split("\n", header_line)[header_line:])
    for number, row in enumerate(_read_rows(body, delimiter), start=header_line + 1):
        if any(cell.strip() for cell in row[len(header) :]):
            raise PromptFileError(f"row {number} has more cells than the header: quote its text")
        record = dict(zip(header, row + [""] * len(header), strict=False))
        yield _parse_record(record, f"row {number}")


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and cells. A title may precede it."""
    for number, line in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE], start=1):
        candidates = []
        for delimiter in ",;\t|":
            cells = next(_read_rows(line, delimiter, strict=False), [])
            if any(cell.strip().lower() in _PROMPT_FIELDS for cell in cells):
                candidates.append((number, delimiter, cells))
        if candidates:
            return max(candidates, key=lambda candidate: len(candidate[2]))
    raise PromptFileError(f"it needs a header with a column named one of: {_PROMPT_FIELD_LIST}")


def _read_rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[list[str]]:
    is_csv = delimiter != "\t"
    return csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=is_csv, strict=strict)


def _parse_record(record: object, location: str) -> Example:
    if isinstance(record, str):
        return Example(record)
    items = record.items() if isinstance(record, dict) else ()
    fields = {name.strip().lower(): value for name, value in items if isinstance(value, str)}
    answer = next((fields[name] for name in _ANSWER_FIELDS if name in fields), "")
    if "instruction" in fields and "prompt" not in fields:
        parts = fields["instruction"].strip(), fields.get("input", "").strip()
        return Example("\n\n".join(parts), answer)
    for name in _PROMPT_FIELDS:
        if name in fields:
            return Example(fields[name], answer)
    raise PromptFileError(f"{location} has no text in a field named one of: {_PROMPT_FIELD_LIST}")
