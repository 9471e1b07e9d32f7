"""Testing an image model that is only served, from the images that it generated."""

from pathlib import Path

from watermarking.detection.detector import compute_key_verdict
from watermarking.detection.suspects import SecretPackets
from watermarking.errors import KeyFileError
from watermarking.keys.image_probes import ImageProbe, list_image_probes
from watermarking.keys.key import Key, Release
from watermarking.marking.images import read_images
from watermarking.results.verdicts import Finding, ReleaseResult, create_untested_finding
from watermarking.triggers.image.black_box import GeneratedImage, run_image_test


def list_release_image_probes(key: Key) -> list[tuple[Release, list[ImageProbe]]]:
    """List the releases with image triggers and their probes. Raises KeyFileError if none."""
    release_probes = [
        (release, list_image_probes(key.derive_packets(release)))
        for release in key.releases
        if release.triggers and release.triggers.kind == "image"
    ]
    if not release_probes:
        raise KeyFileError("the key has no triggers for an image model")
    return release_probes


def examine_images(directory: Path, key: Key, secret_packets: SecretPackets) -> Finding:
    """Test the images in the subdirectories of `directory` that are named after triggers."""
    results = []
    for release, probes in list_release_image_probes(key):
        result = run_image_test(
            GeneratedImage(probe, image)
            for probe in probes
            if (directory / probe.trigger).is_dir()
            for image in read_images(directory / probe.trigger)
        )
        if result.trials:
            results.append(ReleaseResult(release=release.number, result=result))
    if not results:
        return create_untested_finding("it holds no image in a trigger's directory")
    return compute_key_verdict(results, secret_packets)
