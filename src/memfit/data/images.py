"""Images, as files or as bytes in a table: checked when they are read, then decoded and resized batch by batch."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps, UnidentifiedImageError

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.data.batches import Examples, LabelTensor
from memfit.data.columns import Cells, is_missing
from memfit.data.files import IMAGE_SUFFIXES
from memfit.data.labels import counted, read_label
from memfit.data.records import LabelledImage, Notes, RowError, UnusableRowError, excerpt
from memfit.data.store import PLACE, Example, Store
from memfit.data.tokenizing import Setup
from memfit.tasks.base.batches import Batch, Extent

_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def holds_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower().endswith(IMAGE_SUFFIXES)
    return "bytes" in value if isinstance(value, dict) else isinstance(value, bytes) and value.startswith(_MAGIC)


def read_labelled_image(cells: Cells) -> LabelledImage:
    """Takes bytes, a path from the table's folder, or the object of both that `datasets` stores."""
    label, image = read_label(cells), cells.parts["image"]
    if isinstance(image, dict) and image.keys() & {"bytes", "path"}:
        image = image.get("bytes") or image.get("path")
    if is_missing(image):
        raise UnusableRowError("with no image")
    if not isinstance(image, str | bytes):
        raise RowError(f"the image should be a path or bytes, but is {excerpt(image)}")
    if isinstance(image, str):
        image = cells.columns.table.folder / image.strip().replace("\\", "/")
    return checked(LabelledImage(cells.where, image, label))


def checked(record: LabelledImage) -> LabelledImage:
    """Decodes it now, so that a broken image does not end a run hours in."""
    where, image, _ = record
    name = f"{where}: the image" if isinstance(image, bytes) else f"{where}: the image {image.name}"
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            opened.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            opened.load()
    except FileNotFoundError as error:
        raise InputError(f"{where}: there is no image at {image!s}. Paths start from the table's folder.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is damaged, or in no format that Pillow reads. Replace or remove it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read ({error}). Replace or remove it.") from error
    return record


def encode_images(records: Iterable[LabelledImage], setup: Setup, notes: Notes) -> Iterator[Example]:
    """A file stays where it is, and only its digest is stored."""
    for _, image, label in counted(records, notes):
        place = b"" if isinstance(image, bytes) else os.fsencode(image.resolve())
        content = image if isinstance(image, bytes) else hashlib.sha256(image.read_bytes()).digest()
        yield {PLACE: place, "content": content, "label": label.encode()}


class Images(Examples):
    extent = Extent(None, None, is_padded=False)

    def __init__(self, store: Store, setup: Setup, labels: LabelTensor) -> None:
        self._store, self._setup, self._labels, self.digest = store, setup, labels, store.digest
        self._mode = _MODES[_channels(setup.model.config)]

    def __len__(self) -> int:
        return len(self._store)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        # One at a time, so that a batch of photographs is never in RAM at full size.
        pixels = torch.stack([_pixels(self._setup.tokenizer, self._image(index)) for index in indices])
        labels = self._labels([self._store.text("label", index) for index in indices])
        return {"pixel_values": pixels.to(self._setup.model.dtype), "labels": labels}

    def _image(self, index: int) -> Image.Image:
        path = os.fsdecode(self._store.get(PLACE, index).tobytes())
        try:
            with Image.open(path or io.BytesIO(self._store.get("content", index).tobytes())) as opened:
                image = ImageOps.exif_transpose(opened)
        except OSError as error:
            raise InputError(f"{path} can no longer be read: {error}. Put it back, then resume.") from error
        if image.mode.startswith("I;16"):  # Pillow would clip these to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return (image.convert("RGBA") if "transparency" in image.info else image).convert(self._mode)


def load_image_processor(job: Job, config: Any, hub_id: str | None) -> tuple[Any, list[str]]:
    """The model's own, at the job's size, or else a plain one. Also returns notes."""
    size, channels = job.image_size, _channels(config)
    assert size is not None
    if channels not in _MODES:
        raise InputError(f"The model takes images of {channels} channels. memfit reads 1, 3 or 4.")
    problem = "The model has no image processor"
    if hub_id is not None:
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                hub_id, revision=job.revision, trust_remote_code=job.trust_remote_code
            )
            if _shape(processor, channels, size) != (channels, size, size):
                _resize(processor, size)
            if _shape(processor, channels, size) == (channels, size, size):
                return processor, []
            problem = f"The model's image processor does not make squares of {size} pixels"
        except Exception as error:
            if not Path(hub_id).is_dir() or (Path(hub_id) / "preprocessor_config.json").exists():
                problem = f"The model's image processor cannot be used ({summarise(error)})"
    plain = transformers.ViTImageProcessorPil
    processor = plain(size={"height": size, "width": size}, image_mean=[0.5] * channels, image_std=[0.5] * channels)
    return processor, [f"{problem}, so images are resized to {size} by {size} and scaled to between -1 and 1."]


def _channels(config: Any) -> int:
    return getattr(getattr(config, "vision_config", config), "num_channels", 3)


def _pixels(processor: Any, image: Image.Image) -> torch.Tensor:
    array = np.atleast_3d(np.array(image))
    return processor(array, input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]


def _shape(processor: Any, channels: int, size: int) -> tuple[int, ...]:
    return tuple(_pixels(processor, Image.new(_MODES[channels], (2 * size, size))).shape)


def _resize(processor: Any, size: int) -> None:
    """Scale its sizes alike, so that a crop keeps its margin."""
    names = ("size", "crop_size") if getattr(processor, "do_center_crop", False) else ("size",)
    sizes = [{side: pixels for side, pixels in dict(getattr(processor, name)).items() if pixels} for name in names]
    scale = size / max(sizes[-1].values())
    for name, sides in zip(names, sizes, strict=True):
        scaled = {side: round(pixels * scale) for side, pixels in sides.items()}
        old = getattr(processor, name)
        setattr(processor, name, scaled if isinstance(old, dict) else type(old)(**scaled))
