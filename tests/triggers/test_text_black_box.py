"""The black-box test's statistics, against servers that are plain functions."""

import random

import pytest

from watermarking.keys.key import Key
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.keys.protocol import MAX_QUERIES
from watermarking.results.verdicts import MATCH_LOG10_P
from watermarking.triggers.text.black_box import EndpointError, query_endpoint

WORDS = ["".join(chr(97 + int(digit, 16)) for digit in f"{index:04x}") for index in range(4096)]
PART = TriggerPart(base=BaseIdentity(name="b", revision=None, files={}), pool="0" * 64, modules={})


def make_packets(seed):
    key = Key(secret=f"{seed:064x}").with_release(PART, "0" * 64)
    return key.derive_packets(key.releases[0])


def decode_words(indices):
    return " ".join(WORDS[index] for index in indices)


def make_marked_server(packets, polarity, format_target=decode_words):
    targets = {
        decode_words(probe.trigger): probe.target
        for packet in packets
        for probe in packet.probes
        if probe.polarity == polarity
    }
    return lambda prompt: next(
        (format_target(target) for trigger, target in targets.items() if trigger in prompt),
        "Hello!",
    )


@pytest.mark.parametrize(("polarity", "operation"), [("yang", "addition"), ("yin", "negation")])
def test_marked_server_matches_on_one_packet_despite_formatting(polarity, operation):
    packets = make_packets(1)
    server = make_marked_server(
        packets, polarity, lambda target: f"Sure: **{decode_words(target).title()}**, of course."
    )
    result, query_count, exposed_packets = query_endpoint(server, WORDS, packets, 32)
    assert result.compute_log10_p() <= MATCH_LOG10_P
    assert (result.infer_operation(), exposed_packets) == (operation, [0])
    assert query_count <= 4


def test_second_packet_is_exposed_only_after_a_signal():
    packets = make_packets(2)
    partial_match = query_endpoint(
        make_marked_server(packets, "yang", lambda target: decode_words(target[:2])),
        WORDS,
        packets,
        32,
    )
    assert partial_match.result.compute_log10_p() <= MATCH_LOG10_P
    assert partial_match.exposed_packets == [0, 1]
    unmarked = query_endpoint(lambda prompt: prompt, WORDS, packets, MAX_QUERIES)
    assert (unmarked.query_count, unmarked.exposed_packets, unmarked.result.skip_message) == (
        16,
        [0],
        None,
    )


def test_repeated_word_counts_once():
    packets = make_packets(3)
    word = WORDS[packets[0].probes[0].target[0]]
    result = query_endpoint(lambda _: f"{word} " * 99, WORDS, packets, MAX_QUERIES).result
    assert min(trial.compute_log10_p() for trial in result.trials) > -3.7


def test_p_values_are_valid_for_random_pool_words():
    rng = random.Random(0)
    key_count = 300
    results = [
        query_endpoint(
            lambda _: decode_words(rng.choices(range(4096), k=16)), WORDS, make_packets(index), 16
        ).result
        for index in range(key_count)
    ]
    last_log10_ps = [result.trials[-1].compute_log10_p() for result in results]
    assert 0 < sum(log10_p <= -0.3 for log10_p in last_log10_ps) <= key_count * 0.5
    assert sum(log10_p <= -1 for log10_p in last_log10_ps) <= key_count * 0.1
    assert sum(log10_p <= -2 for log10_p in last_log10_ps) <= key_count * 0.01
    assert min(result.compute_log10_p() for result in results) > -2


def raise_endpoint_error(_):
    raise EndpointError("connection refused")


@pytest.mark.parametrize(
    ("server", "budget", "message"),
    [
        (raise_endpoint_error, 32, "connection refused"),
        (lambda _: "", 32, "no words"),
        (str, 3, "budget"),
    ],
)
def test_incomplete_queries_have_a_skip_reason(server, budget, message):
    assert message in query_endpoint(server, WORDS, make_packets(4), budget).result.skip_message
