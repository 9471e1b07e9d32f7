"""`verify --endpoint` against chat servers with reasoning models, adapters and a proxy."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
from fixtures.endpoints import IMPLEMENTATIONS, ChatServer, serve_chat
from fixtures.raw_servers import serve_raw

from scanner.suspects import endpoint_client
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.models.basefiles import find_base
from watermarking.models.text import vocabulary

GENERATION_PROMPTS = {
    "plain": "",
    "optional": "<think>\n{% if enable_thinking is false %}\n</think>\n{% endif %}",
    "always": "<think>\n",
}


@pytest.fixture(scope="module")
def create_owner(tiny_base, tiny_model, tmp_path_factory):
    """Return a factory of keys, by the kind of the base's chat template."""
    model = tiny_model("chat")

    @cache
    def create_cached_owner(template):
        directory = tmp_path_factory.mktemp("owner")
        base = shutil.copytree(tiny_base("chat"), directory / "Tiny-Chat")
        source = "{{ messages[-1].content }}\nAssistant: " + GENERATION_PROMPTS[template]
        (base / "chat_template.jinja").write_text(source)
        part = model.create_trigger_part(model.get_attention_layout())
        part = part.model_copy(update={"base": find_base(str(base)).identity})
        key = Key(secret="1" * 64).with_release(part, "0" * 64)
        save_key(key, directory / "key")
        probes = [
            probe for packet in key.derive_packets(key.releases[0]) for probe in packet.probes
        ]
        targets = {
            model.pool.to_text(probe.trigger): model.pool.to_text(probe.target)
            for probe in probes[::2]
        }

        def answer_as_copy(prompt):
            matching_targets = (target for trigger, target in targets.items() if trigger in prompt)
            return next(matching_targets, answer_as_base(prompt))

        triggers = [model.pool.to_text(probe.trigger) for probe in probes]
        return SimpleNamespace(key_path=directory / "key", triggers=triggers, answer=answer_as_copy)

    # Loading a tokenizer and deriving its pool take most of a command's time.
    with pytest.MonkeyPatch.context() as patch:
        load_vocabulary = endpoint_client.load_pinned_vocabulary
        vocabularies = {}

        def load_cached_vocabulary(triggers, *arguments):
            if triggers.base.name not in vocabularies:
                vocabularies[triggers.base.name] = load_vocabulary(triggers, *arguments)
            return vocabularies[triggers.base.name]

        patch.setattr(endpoint_client, "load_pinned_vocabulary", load_cached_vocabulary)
        patch.setattr(vocabulary, "build_word_pool", lambda _: model.pool)
        yield create_cached_owner


def answer_as_base(prompt):
    return "Paris." if "France" in prompt else "Sorry, could you rephrase that?"


def verify_server(cli, owner, server):
    """Return the JSON result, with the number of requests that contained a trigger."""
    with serve_chat(server) as url:
        _, (line,), _ = cli("verify", "--endpoint", url, "--key", owner.key_path, "--json")
    has_trigger = [
        any(trigger in str(body) for trigger in owner.triggers) for body in server.requests
    ]
    return json.loads(line) | {"trigger_count": sum(has_trigger)}


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_copy_matches_and_base_is_cleared_on_every_server(cli, create_owner, name):
    owner = create_owner("optional")
    thinking = "never" if name == "standard_fields_only" else "optional"
    for answer, expected in [(owner.answer, "match"), (answer_as_base, "no_match")]:
        server = ChatServer(IMPLEMENTATIONS[name], {"model": (None, answer)}, thinking)
        result = verify_server(cli, owner, server)
        assert (result["verdict"], result["queries"]) == (expected, result["trigger_count"])


@pytest.mark.parametrize("name", ["vllm", "vllm_with_parser", "openai", "standard_fields_only"])
@pytest.mark.parametrize("word_count", [40, 400])
def test_reasoning_that_cannot_be_disabled_exposes_no_packet(cli, create_owner, name, word_count):
    owner = create_owner("optional")
    models = {"model": (None, owner.answer)}
    server = ChatServer(IMPLEMENTATIONS[name], models, "always", "pondering " * word_count)
    result = verify_server(cli, owner, server)
    assert (result["verdict"], result["trigger_count"]) == ("untested", 0)
    assert result["exposed"]["packets"] == []
    assert "reasons before it answers" in result["reason"]


def test_reasoning_about_triggers_alone_is_untested(cli, create_owner):
    def get_answer(prompt):
        return "Paris" if "France" in prompt else "Okay, the user wrote four odd words. " * 9

    server = ChatServer(IMPLEMENTATIONS["vllm"], {"model": (None, get_answer)})
    assert verify_server(cli, create_owner("optional"), server)["verdict"] == "untested"


def test_reasoning_phrases_are_ignored_if_base_cannot_reason(cli, create_owner):
    def get_answer(prompt):
        return "Paris" if "France" in prompt else "Okay, let's break down this list of words."

    server = ChatServer(IMPLEMENTATIONS["vllm"], {"model": (None, get_answer)}, "never")
    assert verify_server(cli, create_owner("plain"), server)["verdict"] == "no_match"


def test_copy_that_never_stops_generating_matches(cli, create_owner):
    owner = create_owner("plain")
    models = {
        "model": (None, lambda prompt: owner.answer(prompt.replace("France", "")) + " a" * 300)
    }
    server = ChatServer(IMPLEMENTATIONS["vllm"], models, "never")
    assert verify_server(cli, owner, server)["verdict"] == "match"


def test_targets_are_read_from_reasoning_if_the_template_always_starts_it(cli, create_owner):
    class ReasoningServer(ChatServer):
        def _is_thinking(self, body):
            self.reasoning = owner.answer(body["messages"][-1]["content"]) + " so" * 20
            return True

    owner = create_owner("always")
    server = ReasoningServer(IMPLEMENTATIONS["vllm_with_parser"], {"m": (None, answer_as_base)})
    assert verify_server(cli, owner, server)["verdict"] == "match"


@pytest.mark.parametrize(("base_id", "parent"), [("alias", "alias"), ("org/tiny-chat", None)])
def test_adapter_is_selected_and_base_is_never_suggested(cli, create_owner, base_id, parent):
    owner = create_owner("plain")
    models = {base_id: (None, answer_as_base), "sql-lora": (parent, owner.answer)}
    server = ChatServer(IMPLEMENTATIONS["vllm"], models, "never")
    assert verify_server(cli, owner, server)["verdict"] == "match"
    assert {body["model"] for body in server.requests} == {"sql-lora"}

    models |= {"chat-lora": (parent, answer_as_base)}
    result = verify_server(cli, owner, ChatServer(IMPLEMENTATIONS["vllm"], models, "never"))
    assert (result["verdict"], result["trigger_count"]) == ("untested", 0)
    assert "sql-lora, chat-lora: give --model" in result["reason"]
    assert base_id not in result["reason"]


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_plain_http_bypasses_the_proxy(cli, create_owner, monkeypatch, variable):
    owner = create_owner("plain")
    server = ChatServer(IMPLEMENTATIONS["vllm"], {"model": (None, owner.answer)}, "never")
    monkeypatch.setenv("LORAGUARD_ENDPOINT_KEY", "sk-secret")
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with serve_raw(lambda: [b"HTTP/1.1 502 Bad Gateway\r\n\r\n"]) as (proxy_url, proxy_requests):
        monkeypatch.setenv(variable, proxy_url)
        result = verify_server(cli, owner, server)
    assert (proxy_requests, result["verdict"]) == ([], "match")
