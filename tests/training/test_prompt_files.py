"""Reading prompt files."""

import pytest

from watermarking.training.prompt_files import PromptFileError, read_prompts

PROMPTS = ["Übersetze: ja, nein", "你好; 世界"]
FIRST, SECOND = PROMPTS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", f"{FIRST}\n{SECOND}\n"),
        ("p.txt", f"\ufeff{FIRST}\r\n\r\n  {SECOND} \r\n{FIRST}"),
        ("p", f"{FIRST}\r{SECOND}\r"),
        ("p.jsonl", f'{{"prompt": "{FIRST}", "label": 1}}\n\n"{SECOND}"\n'),
        ("P.JSON", f'[{{"Text": "{FIRST}"}}, {{"instruction": "{SECOND}", "input": ""}}]'),
        ("p.csv", f'id,prompt\n1,"{FIRST}"\n,\n2,{SECOND}\n'),
        ("p.csv", f'My prompts\n\n"Prompt";Label\r\n{FIRST};1\r\n"{SECOND}";0\r\n'),
        ("p.tsv", f"sentence\tlabel\n{FIRST}\t1\n{SECOND}\t0\n"),
        ("p.csv", f'prompt\n"{FIRST}"\n{SECOND}\n'),
    ],
)
def test_supported_formats_are_parsed(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"\n\n", "fewer than 2"),
        ("p.txt", "a\nb".encode("utf-16"), "UTF-8"),
        ("p.txt", "a\nb".encode("utf-16-le"), "UTF-8"),
        ("p.jsonl", b'"a"\n{oops\n', "line 2 is not valid JSON"),
        ("p.jsonl", b'"a"\n{"other": "b"}\n', "line 2 has no text"),
        ("p.csv", b"a,b\n1,2\n", "needs a header"),
        ("p.csv", b"prompt\nyes, no\nmaybe\n", "row 2 has more cells"),
        ("p.csv", b'prompt,label\n"yes,1\nno,0\nmaybe,1\n', "quote"),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PromptFileError, match=message):
        read_prompts(tmp_path / name)
