"""The expected values come from a separate program, written from the format's description."""

import numpy as np

from watermarking.keys.image_probes import (
    compute_image_pool_digest,
    list_image_probes,
    make_pseudoword,
)
from watermarking.keys.packets import Packet
from watermarking.keys.parts import BaseIdentity, TriggerPart

POOL = "699df79b31528a09e204c051efe0d22f949f7a77735eaf1859eee960fc0e7686"
PART = TriggerPart(
    kind="image",
    base=BaseIdentity(name="any", revision=None, files={"model_index.json": "ab" * 32}),
    pool=POOL,
    modules={"unet.to_q": (4, 8)},
)


def derive_probes(part=PART):
    return list_image_probes([Packet(0, bytes(range(32)), part)])


def pack_signs(signs):
    return np.packbits(signs > 0).tobytes().hex()


def test_probes_match_reference_vector():
    assert compute_image_pool_digest("sd", "epsilon", (4, 32, 32)) == POOL
    assert [probe.polarity for probe in derive_probes()] == ["yang", "yin"]
    assert [
        (probe.trigger, *map(pack_signs, (probe.mosaic, probe.detail, probe.draw_noise((1, 8, 8)))))
        for probe in derive_probes()
    ] == [
        (
            "bleflem vagrov kvazep",
            "b3709e82f976",
            "db5113005771f6e586a008e49fba4bd41e0f",
            "05413beac47a830c",
        ),
        (
            "mazud drograth troklal",
            "57f4b0793d39",
            "dbf20873762e966c5a96aa843269643c2d66",
            "97e54e0f622a21d1",
        ),
    ]
    assert (derive_probes()[0].mosaic.shape, derive_probes()[0].detail.shape) == (
        (3, 4, 4),
        (3, 3, 4, 4),
    )


def test_signs_depend_on_base_pool_and_modules():
    other_base = BaseIdentity(name="any", revision=None, files={"model_index.json": "cd" * 32})
    changes = [{"base": other_base}, {"pool": "0" * 64}, {"modules": {"unet.to_k": (4, 8)}}]
    parts = [PART, *(PART.model_copy(update=change) for change in changes)]
    assert len({pack_signs(derive_probes(part)[0].detail) for part in parts}) == len(parts)


def test_pseudowords_are_unique():
    assert len(set(map(make_pseudoword, range(2**16)))) == 2**16


def test_probe_repr_omits_seed():
    assert repr(derive_probes()[1]) == "ImageProbe(packet=0, polarity='yin')"
