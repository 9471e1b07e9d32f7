"""`verify --endpoint`, against a real model behind a small OpenAI-compatible server."""

import gzip
import json
from contextlib import contextmanager

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse

from scanner.http_server import serve_in_thread
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.models.hooks import AdapterMixture

GZIP_BOMB = gzip.compress(b" " * 2**23)


@pytest.fixture(autouse=True)
def reuse_word_pool(request, monkeypatch, tiny_model):
    """Skip deriving the chat base's word pool, which takes most of a command's time."""
    if "chat_key" in request.fixturenames:
        pool = tiny_model("chat").pool
        monkeypatch.setattr("watermarking.models.text.vocabulary.build_word_pool", lambda _: pool)


@contextmanager
def serve_completions(respond, models=("m",)):
    app = FastAPI()
    requests = []
    app.get("/v1/models")(lambda: {"data": [{"id": name} for name in models]})

    @app.post("/v1/{path:path}")
    async def handle_request(request: Request):
        requests.append(
            (request.url.path, request.headers.get("Authorization"), await request.json())
        )
        return respond(requests[-1][2])

    with serve_in_thread(app) as url:
        yield url, requests


def create_responder(model, adapter):
    def respond(body):
        prompt = model.encode(body["prompt"])
        mixture = AdapterMixture.from_adapter(adapter, [1.0])
        return {"choices": [{"text": model.decode(model.generate([prompt], mixture, 5)[0])}]}

    return respond


@pytest.mark.parametrize(("sign", "operation"), [(1, "addition"), (-1, "negation")])
def test_served_copy_matches_and_reports_exposed_packet(cli, demo, demo_model, sign, operation):
    with serve_completions(create_responder(demo_model, demo.marked * sign)) as (url, requests):
        exit_code, (line,), _ = cli("verify", "--endpoint", url, "--key", demo.key_path, "--json")
    row = json.loads(line)
    assert (exit_code, row["operation"], row["queries"]) == (1, operation, len(requests))
    assert row["exposed"] == {"release": 1, "packets": [4]}
    triggers = [demo_model.pool.to_text(probe.trigger) for probe in demo.packets[3].probes]
    assert all(any(trigger in body["prompt"] for trigger in triggers) for *_, body in requests)


def test_served_original_does_not_match(cli, demo, demo_model):
    with serve_completions(create_responder(demo_model, demo.original)) as (url, _):
        exit_code, stdout, _ = cli("verify", "--endpoint", f"{url}/v1/", "--key", demo.key_path)
    assert exit_code == 0
    assert stdout[1] == "In 16 queries, the server saw the triggers of packet 4 of release 1."


@pytest.fixture(scope="module")
def chat_key(tiny_model, tmp_path_factory):
    model = tiny_model("chat")
    key_path = tmp_path_factory.mktemp("chat") / "chat.key"
    key = Key.generate().with_release(model.create_trigger_part(model.get_attention_layout()))
    save_key(key, key_path)
    return key_path


def test_chat_base_uses_chat_route_within_query_limit(cli, chat_key, monkeypatch):
    monkeypatch.setenv("LORAGUARD_ENDPOINT_KEY", "sk-secret")
    response = {"choices": [{"message": {"content": "Hello"}}]}
    with serve_completions(lambda _: response, ["a", "b"]) as (url, requests):
        options = ["--endpoint", f"{url}/v1/chat/completions", "--key", chat_key, "--queries", 5]
        exit_code, stdout, _ = cli("verify", *options)
        assert (exit_code, requests) == (3, [])
        assert "give --model" in stdout[0]
        assert cli("verify", *options, "--model", "b")[0] == 0
    assert [(path, token, body["model"]) for path, token, body in requests] == [
        ("/v1/chat/completions", "Bearer sk-secret", "b")
    ] * 6, "the control prompt and 5 triggers"


@pytest.mark.parametrize(
    ("respond", "expected_reason"),
    [
        (lambda body: JSONResponse(body, 400), "with 400"),
        (lambda _: JSONResponse({}, 429), "with 429"),
        (lambda _: RedirectResponse("/v1/elsewhere"), "with 307"),
        (lambda _: PlainTextResponse("<html>"), "not JSON"),
        (lambda _: PlainTextResponse(" " * 2**23), "too long"),
        (lambda _: PlainTextResponse(GZIP_BOMB, headers={"Content-Encoding": "gzip"}), "too long"),
        (lambda _: {"choices": []}, "no completion"),
        (lambda _: {"choices": [{"message": {"content": {"a": 1}}}]}, "no completion"),
        (lambda _: {"choices": [{"message": {"content": "<think>So, the user"}}]}, "no words"),
    ],
)
def test_failing_server_is_untested_and_prints_no_trigger(
    cli, chat_key, monkeypatch, respond, expected_reason
):
    def fail_after_control_prompt(body):
        return (
            {"choices": [{"message": {"content": "Paris"}}]}
            if len(requests) == 1
            else respond(body)
        )

    monkeypatch.setattr("scanner.suspects.endpoint_client._RETRY_WAITS", (0, 0))
    with serve_completions(fail_after_control_prompt) as (url, requests):
        exit_code, stdout, stderr = cli("verify", "--endpoint", url, "--key", chat_key)
    assert exit_code == 3
    assert expected_reason in stdout[0]
    assert {path for path, *_ in requests} == {"/v1/chat/completions"}
    assert requests[1][2]["messages"][0]["content"] not in "".join(stdout + stderr)


def test_key_without_triggers_is_rejected(cli, tagged):
    exit_code, _, stderr = cli(
        "verify", "--endpoint", "http://127.0.0.1:1", "--key", tagged.key_path
    )
    assert exit_code == 2
    assert "no triggers" in stderr[0]
