"""The images in a bundle must be the ones that the suspect generates."""

import base64
from io import BytesIO

import pytest
from fixtures.bases import make_random_adapter
from fixtures.evidence import override_field
from PIL import Image

from scanner.evidence.errors import EvidenceError, FalseClaimError
from scanner.evidence.triggers.image import (
    decode_image,
    encode_image,
    observe_triggers,
    verify_outputs,
)
from watermarking.keys.key import Key
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.triggers.methods import select_trigger_method


@pytest.mark.usefixtures("few_decoys", "few_sampling_steps")
def test_image_from_other_precision_verifies_and_forged_image_does_not(tiny_diffusion):
    model = tiny_diffusion("sd2")
    layout = {name: shape for name, shape in model.layout.items() if name.endswith("attn2.to_v")}
    key = Key(secret="4" * 64).with_release(model.create_trigger_part(layout), "0" * 64)
    suspect = make_random_adapter(layout)
    packet = key.derive_packets(key.releases[0])[0]
    detection = select_trigger_method(model).run_test(suspect, [packet])
    half_model = load_model(find_base(model.identity.name), Runtime(precision="bfloat16"))
    claimed = observe_triggers(half_model, suspect, packet, detection)
    measured = observe_triggers(model, suspect, packet, detection)
    assert verify_outputs(model, suspect, packet, claimed, measured).startswith("6 of the 6 images")

    yang, yin = claimed.probes
    forged_image = encode_image(Image.new("RGB", decode_image(yang.base).size, "red"))
    forged = override_field(claimed, probes=(override_field(yang, base=forged_image), yin))
    with pytest.raises(EvidenceError, match="only 5 of the 6 images"):
        verify_outputs(model, suspect, packet, forged, measured)


def test_image_with_corrupt_exif_is_false():
    Image.new("RGB", (8, 8)).save(buffer := BytesIO(), "PNG", exif=b"not a TIFF header")
    with pytest.raises(FalseClaimError, match="cannot be decoded"):
        decode_image(base64.b64encode(buffer.getvalue()).decode())
