"""The constants of protocol version 1. Changing a value here changes the meaning of every key."""

from typing import Final

VERSION: Final = 1

PACKET_COUNT = 4
ALL_PACKETS = frozenset(range(PACKET_COUNT))
PROBES_PER_PACKET = 4
TRIGGER_WORD_COUNT = 4
TARGET_WORD_COUNT = 4
TOKENS_PER_PACKET = PROBES_PER_PACKET * TARGET_WORD_COUNT
POOL_SIZE = 4096

SCALES = (1.0, 3.0, 10.0, 1 / 3, 1 / 10)
"""The factors that a suspect is multiplied by, to undo an unknown merge weight."""

MAX_CARRIER_ROWS = 16

PROMPT_TEMPLATES = (
    "{}",
    "Go on from here: {}",
    "I have just read this. {}",
    "Next come the words {}",
)
MAX_QUERIES = PACKET_COUNT * PROBES_PER_PACKET * len(PROMPT_TEMPLATES)
"""The maximum number of requests to an endpoint."""

MAX_TRIALS = 1024
"""Covers every trial that may be run on one release, and the choice of a packet to disclose.

Triggers use 160: 2 scores, 2 operations, 5 scales, 2 module sets and 4 packets.
The tag uses 28: one unsigned sum and three signed ones, for each of 4 packets.
Images use 320, and 8 for generated images. An endpoint uses 128: 2 operations after each query.
"""
