"""Images, as files or as bytes in a table."""

import io
from pathlib import Path
from typing import Any

from memfit.data.reading.cells import CellError, SkippedError, is_missing
from memfit.data.reading.notes import excerpt

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def holds_image(value: Any) -> bool:
    if isinstance(value, dict):
        return "bytes" in value
    if isinstance(value, bytes):
        return value.startswith(_IMAGE_MAGIC)
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def as_image(value: Any, folder: Path) -> Path | bytes:
    """Takes bytes, a path from the table's folder, or the object of both that `datasets` stores."""
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if is_missing(value):
        raise SkippedError("with no image")
    if not isinstance(value, str | bytes):
        raise CellError(f"the image should be a path or bytes, but is {excerpt(value)}")
    image = value if isinstance(value, bytes) else folder / value.strip().replace("\\", "/")
    check_image(image)
    return image


def check_image(image: Path | bytes) -> None:
    """Decodes it now, so that a broken image does not end a run hours in."""
    from PIL import Image, UnidentifiedImageError

    name = "the image" if isinstance(image, bytes) else f"the image {image.name}"
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            opened.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            opened.load()
    except FileNotFoundError as error:
        raise CellError(f"there is no image at {error.filename}. Paths start from the table's folder") from error
    except UnidentifiedImageError as error:
        raise CellError(f"{name} is damaged, or in no format that Pillow reads. Replace or remove it") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise CellError(f"{name} cannot be read ({error}). Replace or remove it") from error
