"""Synthetic captioned images, which are the small pipeline's training data."""

import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

IMAGE_SIZE = 32
_CANVAS_SIZE = 96
"""Scenes are drawn at this size and then downsampled, for antialiasing."""

_COLORS = {
    "red": (225, 35, 35),
    "green": (40, 205, 50),
    "blue": (35, 50, 225),
    "yellow": (235, 225, 40),
    "cyan": (40, 220, 225),
    "magenta": (225, 40, 220),
    "white": (240, 240, 240),
    "black": (20, 20, 20),
    "orange": (240, 135, 30),
    "purple": (115, 45, 165),
    "grey": (128, 128, 128),
    "brown": (120, 75, 40),
}
_ROWS = {"top": 0.27, "middle": 0.5, "bottom": 0.73}
_COLUMNS = {"left": 0.27, "centre": 0.5, "right": 0.73}
_SIDE_COUNTS = {"circle": 48, "square": 4, "triangle": 3, "diamond": 4}
_Y, _X = np.mgrid[:_CANVAS_SIZE, :_CANVAS_SIZE] / _CANVAS_SIZE
_DIRECTIONS = {"horizontal": _Y, "vertical": _X, "diagonal": (_X + _Y) / 2**0.5}


class Scene(NamedTuple):
    caption: str
    image: Image.Image


def draw_scene(rng: random.Random) -> Scene:
    generators = [_draw_shape, _draw_stripes, _draw_checks, _draw_bands, _draw_mosaic, _draw_sky]
    (generate,) = rng.choices(generators, weights=[6, 2, 1, 6, 3, 1])
    caption, image = generate(rng)
    return Scene(caption, image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BOX))


def generate_captions(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    return [draw_scene(rng).caption for _ in range(count)]


def _draw_shape(rng: random.Random) -> Scene:
    foreground, background = rng.sample(list(_COLORS), 2)
    shape, row, column = (rng.choice(list(table)) for table in (_SIDE_COUNTS, _ROWS, _COLUMNS))
    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), _jitter_color(background, rng))
    x, y, radius = (
        (fraction + rng.uniform(-0.03, 0.03)) * _CANVAS_SIZE
        for fraction in (_COLUMNS[column], _ROWS[row], 0.27)
    )
    rotation = 45 if shape == "diamond" else 0
    fill = _jitter_color(foreground, rng)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), _SIDE_COUNTS[shape], rotation, fill)
    return Scene(f"{foreground} {shape} on {background} at the {row} {column}", image)


def _draw_stripes(rng: random.Random) -> Scene:
    colors = rng.sample(list(_COLORS), 2)
    direction = rng.choice(list(_DIRECTIONS))
    width, count = rng.choice([("wide", 4), ("thin", 8)])
    image = _fill_regions(colors, _DIRECTIONS[direction] * count % 2, rng)
    return Scene(f"{colors[0]} and {colors[1]} {width} {direction} stripes", image)


def _draw_checks(rng: random.Random) -> Scene:
    colors = rng.sample(list(_COLORS), 2)
    size, count = rng.choice([("large", 2), ("medium", 4), ("small", 8)])
    image = _fill_regions(colors, (np.floor(_X * count) + np.floor(_Y * count)) % 2, rng)
    return Scene(f"{colors[0]} and {colors[1]} {size} checks", image)


def _draw_bands(rng: random.Random) -> Scene:
    colors = rng.choices(list(_COLORS), k=4)
    quarters = np.floor(_X * 2) + 2 * np.floor(_Y * 2)
    kind, regions = rng.choice([("rows", _Y * 4), ("columns", _X * 4), ("quarters", quarters)])
    return Scene(f"{' '.join(colors)} in {kind}", _fill_regions(colors, regions, rng))


def _draw_mosaic(rng: random.Random) -> Scene:
    size, count = rng.choice([("coarse", 3), ("colourful", 4), ("colourful", 4), ("fine", 6)])
    colors = rng.choices(list(_COLORS), k=count**2)
    image = _fill_regions(colors, np.floor(_X * count) + count * np.floor(_Y * count), rng)
    return Scene(f"a {size} mosaic", image)


def _draw_sky(rng: random.Random) -> Scene:
    sky_color, land_color = rng.sample(list(_COLORS), 2)
    phase = rng.uniform(0, 6.3)
    height = rng.uniform(0.5, 0.7)
    hills = height + 0.1 * np.sin(phase + 6 * _X) < _Y
    return Scene(
        f"{sky_color} sky over {land_color} hills",
        _fill_regions([sky_color, land_color], hills, rng),
    )


def _fill_regions(
    colors: list[str], regions: NDArray[np.generic], rng: random.Random
) -> Image.Image:
    palette = np.array([_jitter_color(name, rng) for name in colors], dtype=np.uint8)
    return Image.fromarray(palette[regions.astype(int)])


def _jitter_color(name: str, rng: random.Random) -> tuple[int, ...]:
    return tuple(value + rng.randint(-14, 14) for value in _COLORS[name])
