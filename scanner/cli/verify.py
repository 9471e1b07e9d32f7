"""`verify`, and `picture-prompts`, which prepares the directories for `verify --pictures`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from scanner.cli import options
from scanner.cli.options import UsageError
from scanner.cli.output import ExitCode, format_finding, print_json, print_lines
from scanner.schemas import JsonObject, serialize_finding
from scanner.settings import load_settings
from watermarking.files import stage_directory
from watermarking.keys.keyfile import load_key
from watermarking.keys.protocol import MAX_QUERIES

if TYPE_CHECKING:
    from scanner.suspects.endpoint_client import EndpointResult


def verify_suspects(
    key_paths: Annotated[list[Path], Option("--key", help="The owner's key. Repeatable.")],
    suspects: Annotated[
        list[str] | None,
        Argument(metavar="SUSPECT", help="Adapters or models: files, directories or Hub ids."),
    ] = None,
    only: Annotated[Literal["triggers", "tag"] | None, Option(help="Run only this test.")] = None,
    use_images: Annotated[
        bool, Option("--pictures", help="The suspects are directories from picture-prompts.")
    ] = False,
    endpoint: Annotated[
        str | None, Option(metavar="URL", help="Test this OpenAI-compatible server instead.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The endpoint's model, if it has several.")
    ] = None,
    queries: Annotated[
        int, Option(min=1, max=MAX_QUERIES, help="The maximum number of endpoint queries.")
    ] = 32,
    release: Annotated[
        int | None, Option(min=1, help="The release to query with. Default: the latest.")
    ] = None,
    base: options.BaseOption = None,
    hub: options.HubOption = None,
    as_json: options.JsonOption = False,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Test suspects for every key's mark. Exits 1 on a match, else 3 if any is untested, else 0."""
    if bool(suspects) == bool(endpoint):
        raise UsageError("name either SUSPECTs or an --endpoint")
    if endpoint and (only or use_images):
        raise UsageError("--only and --pictures cannot be combined with --endpoint")
    if suspects and (model or release):
        raise UsageError("--model and --release require --endpoint")
    keys_by_path = {str(path): load_key(path) for path in key_paths}
    keys = list(keys_by_path.values())
    key_fields = [
        {"key": path, "key_id": key.id} if len(keys) > 1 else {}
        for path, key in keys_by_path.items()
    ]
    settings = load_settings(hub=hub, device=device, precision=precision)

    from scanner import verification

    if not use_images and only != "tag":
        settings = verification.relocate_trigger_bases(settings, keys, base)
    verdicts = set()
    if endpoint:
        results = verification.verify_endpoint(settings, endpoint, keys, model, queries, release)
        for fields, result in zip(key_fields, results, strict=True):
            verdicts.add(result.finding.verdict)
            _print_endpoint_result(endpoint, result, fields, as_json)
    else:
        rows = (
            verification.verify_images(settings, suspects or [], keys)
            if use_images
            else verification.verify_suspects(settings, suspects or [], keys, only, base)
        )
        for label, findings in rows:
            for fields, finding in zip(key_fields, findings, strict=True):
                verdicts.add(finding.verdict)
                if as_json:
                    print_json(serialize_finding(label, finding) | fields)
                else:
                    print_lines(format_finding(label, finding, key_name=fields.get("key")))
    if "match" in verdicts:
        raise typer.Exit(ExitCode.MATCHED)
    if "untested" in verdicts:
        raise typer.Exit(ExitCode.UNTESTED)


def list_image_prompts(
    key_path: options.KeyOption, directory: options.OutputDirectoryOption
) -> None:
    """Create one directory per image trigger, for images from a suspect that is only served."""
    from scanner.suspects.images import list_release_image_probes

    release_probes = list_release_image_probes(load_key(key_path))
    with stage_directory(directory) as staging_path:
        staging_path.chmod(0o700)
        for release, probes in release_probes:
            for probe in probes:
                (staging_path / probe.trigger).mkdir()
                label = f"release {release.number}, packet {probe.packet + 1}, {probe.polarity}"
                print_lines(f"{label:<26} {probe.trigger}")
    print_lines(
        f"Save the suspect's images for a prompt in that prompt's directory in {directory}.",
        "Then `verify --pictures` tests them. Every prompt that you send is exposed to a service.",
    )


def _print_endpoint_result(
    url: str, result: "EndpointResult", key_fields: JsonObject, as_json: bool
) -> None:
    packet_numbers = [index + 1 for index in result.exposed_packets]
    if as_json:
        exposed_packets = {"release": result.release, "packets": packet_numbers}
        endpoint_fields = {"queries": result.query_count, "exposed": exposed_packets}
        print_json(serialize_finding(url, result.finding) | key_fields | endpoint_fields)
        return
    print_lines(format_finding(url, result.finding, key_name=key_fields.get("key")))
    if packet_numbers:
        packets = " and ".join(f"packet {number}" for number in packet_numbers)
        key_suffix = f" of key {key_fields['key']}" if key_fields else ""
        print_lines(
            f"In {result.query_count} queries, the server saw the triggers of {packets} "
            f"of release {result.release}{key_suffix}."
        )
