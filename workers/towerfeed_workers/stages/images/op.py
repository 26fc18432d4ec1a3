"""The op of the stages in `towerfeed.image`. Stored states depend on how a crop is drawn, so that must not change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from towerfeed_protos.elements.columns import Array
from towerfeed_protos.elements.field_options import field_name
from towerfeed_protos.errors import PipelineError
from towerfeed_protos.ordering.permutations import EpochSeeds, fractions
from towerfeed_workers.rows import Layout, RecordFailed, Rows, require_dense, require_fields
from towerfeed_workers.stages.images.regions import Box, Decoded, Decoder, Picture, mirror, resize_into
from towerfeed_workers.stages.op import BoundStage, Context, Op, Segment

_TRIES = 10  # to draw a box that fits into the image


class Image(Op):
    """The stages of `towerfeed.image`. The params are the arguments of the function that made the stage."""

    def build(self, stages: Sequence[BoundStage], context: Context) -> Segment:
        return _Images(stages[0], context)


class _Images(Segment):
    """Replaces the image column with decoded pixels, and passes the other columns on."""

    def __init__(self, stage: BoundStage, context: Context) -> None:
        self._stage, self._settings, self._context = stage, stage.params, context
        self._name = f"image.{stage.name}()"
        self._size: Sequence[int] | None = stage.params.get("size")
        self._dtype: str = stage.params.get("dtype") or "uint8"
        self._warns_of_narrowing = not stage.params.get("dtype")
        self._decoder = Decoder(
            self._dtype, stage.params.get("mask", False), stage.params.get("exif_orientation"), self._on_narrowing
        )
        self._plans: dict[object, tuple[int, Layout]] = {}

    def prepare(self, layout: Layout) -> Layout | None:
        if layout.specs is None:
            return None
        require_dense(layout, self._name)
        return self._plan(layout, [(spec.dtype.name, spec.shape.rank) for spec in layout.specs])[1]

    def __call__(self, rows: Rows, seeds: EpochSeeds) -> list[Rows]:
        key = rows.layout, *((column.dtype, column.ndim) for column in rows.columns)
        if key not in self._plans:
            require_dense(rows.layout, self._name)
            kinds = [("string" if c.dtype.kind == "O" else c.dtype.name, c.ndim - 1) for c in rows.columns]
            self._plans[key] = self._plan(rows.layout, kinds)
        leaf, layout = self._plans[key]
        images = rows.columns[leaf]
        if images.ndim > 1 and (self._decoder.mask or self._decoder.exif_orientation):
            raise PipelineError(
                f"{self._name} was given pixels, but mask= and exif_orientation= need the encoded image. "
                "Pass the option to the stage that decodes it."
            )
        if images.ndim > 1 and images.shape[-1] != 3:
            raise RecordFailed(f"{self._name} takes pixels with 3 channels, and these have shape {images.shape[1:]}.")

        def replaced(part: Rows, column: Array) -> Rows:
            return Rows(
                layout, [*part.columns[:leaf], column, *part.columns[leaf + 1 :]], part.record_offsets, part.keys
            )

        try:
            if self._size is None:
                return [
                    replaced(rows[n : n + 1], self._whole(self._picture(image))[None]) for n, image in enumerate(images)
                ]
            crops = np.empty((len(rows), *self._size, 3), self._dtype)
            for crop, image, key, offset in zip(
                crops, images, rows.keys.tolist(), rows.record_offsets.tolist(), strict=True
            ):
                seed = seeds.seed(self._stage.number, key, offset)  # one by one, since a cache() gives single rows
                self._crop_into(crop, self._picture(image), fractions(*seed))
        except ValueError as error:
            raise RecordFailed(f"{self._name} cannot read the image: {error}.") from None
        return [replaced(rows, crops)]

    def _picture(self, image: bytes | Array) -> Picture:
        return self._decoder.open(image) if isinstance(image, bytes) else Decoded(image)

    def _on_narrowing(self) -> None:
        if self._warns_of_narrowing:
            self._warns_of_narrowing = False
            self._context.warn(
                f"{self._name} keeps only the top 8 bits of images that have up to 16. "
                "Pass dtype='uint16' to keep them all, or dtype='uint8' if 8 bits are enough."
            )

    def _plan(self, layout: Layout, kinds: list[tuple[str, int | None]]) -> tuple[int, Layout]:
        """Returns the index of the image's leaf, and the output's layout. `kinds` has each leaf's dtype and rank."""
        field, fields, paths = self._settings["field"], layout.structure.fields(), layout.structure.paths()
        require_fields(layout, self._name, [] if field is None else [field])
        named = [n for n, keys in enumerate(fields) if field is None or field_name(field) in map(field_name, keys)]
        accepted = ("string", 0), ("string", None), (self._dtype, 3), (self._dtype, None)
        images = [n for n in named if kinds[n] in accepted]
        if len(images) > 1:  # read_image_folder gives a path beside the image
            images = [n for n in images if fields[n] != ("path",)]
        if len(images) > 1:
            raise PipelineError(f"{self._name} could mean {' or '.join(paths[n] for n in images)}. Pass field=.")
        if not images:
            found = ", ".join(f"{paths[n]} is {kinds[n][0]} with {kinds[n][1]} axes" for n in named)
            if nones := layout.structure.none_paths():
                raise RecordFailed(f"{self._name} finds no image, and {nones[0]} is None.")
            raise PipelineError(
                f"{self._name} takes one string, or {self._dtype} of shape (height, width, 3), but {found}."
            )
        leaf, specs = images[0], layout.specs
        if specs:
            sides = self._size or (None, None)
            image = type(specs[leaf])(sides if self._decoder.mask else [*sides, 3], self._dtype)
            specs = (*specs[:leaf], image, *specs[leaf + 1 :])
        return leaf, Layout(layout.structure, specs)

    def _whole(self, source: Picture) -> Array:
        """Returns the whole image, shrunk if its shorter side is above the limit."""
        box, shorter = Box(0, 0, source.height, source.width), min(source.height, source.width)
        if not (side := self._settings["shorter_side"]) or shorter <= side:
            return source.pixels(box, (source.height, source.width))
        height, width = round(source.height * side / shorter), round(source.width * side / shorter)
        if self._decoder.mask:  # an average of two class numbers would be a third class
            return cv2.resize(
                source.pixels(box, (height, width)), (width, height), interpolation=cv2.INTER_NEAREST_EXACT
            )
        pixels = np.empty((height, width, 3), self._dtype)
        resize_into(pixels, source, box)
        return pixels

    def _crop_into(self, crop: Array, source: Picture, uniforms: Iterator[float]) -> None:
        if not source.height or not source.width:
            raise ValueError("it has no pixels")
        if resize := self._settings.get("resize"):
            zoom = min(source.height, source.width) / resize
            resize_into(crop, source, _centred(source, crop.shape[0] * zoom, crop.shape[1] * zoom))
            return
        flips = next(uniforms) < 0.5
        resize_into(crop, source, _random_box(source, self._settings, uniforms))
        if flips and self._settings["flip"]:
            mirror(crop)


def _random_box(source: Picture, settings: Mapping[str, Any], uniforms: Iterator[float]) -> Box:
    """Draws a box whose area is uniform in `scale`, and whose aspect ratio is log-uniform in `ratio`."""
    (least, most), (narrowest, widest) = settings["scale"], settings["ratio"]
    for _ in range(_TRIES):
        area = source.height * source.width * (least + (most - least) * next(uniforms))
        ratio = narrowest * (widest / narrowest) ** next(uniforms)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= source.height and 0 < width <= source.width:
            top, left = (int(next(uniforms) * (room + 1)) for room in (source.height - height, source.width - width))
            return Box(top, left, height, width)
    return _centred(source, min(source.height, source.width / narrowest), min(source.width, source.height * widest))


def _centred(source: Picture, height: float, width: float) -> Box:
    height, width = max(1, round(height)), max(1, round(width))
    return Box((source.height - height) // 2, (source.width - width) // 2, height, width)
