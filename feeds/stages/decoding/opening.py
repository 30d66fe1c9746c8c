"""What an image's header says, and which images are refused for it."""

import io
from typing import Any, NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 120_000_000
# Pillow knows more, and hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


class OpenedImage(NamedTuple):
    """An image of which only the header has been read."""

    data: Any
    image: Image.Image
    orientation: int  # EXIF's; 1 for upright

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, once it is upright."""
        width, height = self.image.size
        return (height, width) if self.orientation >= 5 else (width, height)

    @property
    def is_plain_jpeg(self) -> bool:
        image = self.image
        return image.format == "JPEG" and image.mode != "CMYK" and self.orientation == 1


def opened(data: Any) -> OpenedImage:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MAX_PIXELS:,}"
        )
    if image.format == "TIFF":  # Pillow turns these itself
        image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return OpenedImage(data, image, orientation if orientation in range(2, 9) else 1)
