"""Which part of an image is kept."""

import math
from collections.abc import Sequence

Box = tuple[int, int, int, int]  # left, top, right, bottom

# torchvision's RandomResizedCrop.
LEAST_AREA = 0.08
WIDEST = 4 / 3
TRIES = 10
DRAWS = 2 + 2 * TRIES


def center_box(width: int, height: int, aspect: float) -> Box:
    """The largest that is `aspect` times as wide as it is high."""
    across = min(max(round(height * aspect), 1), width)
    down = min(max(round(width / aspect), 1), height)
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def random_box(width: int, height: int, draws: Sequence[float]) -> Box:
    """`draws` are DRAWS numbers from 0 up to 1."""
    for share, shape in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (LEAST_AREA + (1 - LEAST_AREA) * share)
        aspect = WIDEST ** (2 * shape - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
            return left, top, left + across, top + down
    return center_box(width, height, min(max(width / height, 1 / WIDEST), WIDEST))
