"""Reading the image files that a user supplies."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from watermarking.errors import ImageFileError, format_error
from watermarking.progress import report_progress

MAX_IMAGES = 10_000
_MAX_IMAGE_SIZE = (1024, 1024)
_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif"}


def read_images(path: Path) -> Iterator[Image.Image]:
    """Read one file, or every image in a directory. Pillow rejects over 178 million pixels."""
    suffixes = Image.registered_extensions().keys() & _SUFFIXES
    entries = (entry for entry in path.glob("[!.]*") if entry.suffix.lower() in suffixes)
    paths = sorted(entries) if path.is_dir() else [path]
    if len(paths) > MAX_IMAGES:
        raise ImageFileError(f"{path} is over the limit of {MAX_IMAGES:,} images")
    return map(_read_image, paths)


def _read_image(path: Path) -> Image.Image:
    report_progress(f"Reading {path}", transient=True)
    try:
        with Image.open(path) as image:
            image.thumbnail(_MAX_IMAGE_SIZE)
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ImageFileError(f"cannot read the image {path}: {format_error(error)}") from error
