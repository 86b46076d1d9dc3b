"""The image processors of the vision families: one grid of patches, or square tiles."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from erniekit.config import DataArguments
from erniekit.data.images.files import UnusableImage
from erniekit.data.images.processor import Grid, ImageLayout, ImageProcessor, ResizedImage

# WAS-MODULE-DOC PaddleOCR-VL's and Qwen3-VL's rule: an image keeps its shape, as one grid within
# an area.


MAX_RATIO = 200


class _OneGrid(ImageProcessor):
    defaults = {
        "resample": Image.Resampling.BICUBIC,
        "rescale_factor": 1 / 255,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "patch_size": 14,
        "merge_size": 2,
    }
    has_three_positions = True

    def batch_arrays(
        self, views: list[ResizedImage], patches: list[Any]
    ) -> dict[str, NDArray[Any]]:
        grids = [view.layout.grids[0] for view in views]
        return {
            "pixel_values": np.concatenate(list(map(self._as_given_there, patches, grids))),
            "image_grid_thw": np.array([(1, *grid) for grid in grids], np.int64),
        }

    def size_settings(self) -> dict[str, Any]:
        """Releases of `transformers`, and a model's own code, differ in which keys they read."""
        areas = {"min_pixels": self._least, "max_pixels": self._most}
        size = self._given.get("size") or {}
        if size.keys() & areas.keys():
            return areas | {"size": size | areas}
        return areas | {"size": size | {"shortest_edge": self._least, "longest_edge": self._most}}

    def _as_given_there(self, patches: NDArray[Any], grid: Grid) -> NDArray[Any]:
        raise NotImplementedError

    def _read(self, model: Mapping[str, Any], settings: DataArguments) -> None:
        given = self._given
        self.patch, self._merge = given["patch_size"], given["merge_size"]
        self.tag_ids = [
            model[f"{name}_token_id"] for name in ("vision_start", "image", "vision_end")
        ]
        least, most = (
            given.get(key) or given["size"].get(key) or given["size"][edge]
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )
        # The user's one bound wins over the model's other.
        self._least = settings.min_pixels or min(least, settings.max_pixels or least)
        self._most = settings.max_pixels or max(most, self._least)

    def _layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._cells(width, height)
        start, placeholder, end = self.tag_ids
        ids = np.array([start, *[placeholder] * (rows * columns), end], np.int64)
        positions = np.zeros((3, len(ids)), np.int64)
        positions[:, 1:-1] = 1 + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, -1] = 1 + max(rows, columns)
        grid = rows * self._merge, columns * self._merge
        return ImageLayout(ids, np.arange(1, len(ids) - 1), (grid,), positions)

    def _frames(self, image: Image.Image) -> list[Image.Image]:
        width, height = (cells * self.patch * self._merge for cells in self._cells(*image.size))
        return [image.resize((width, height), self._resample)]

    def _cells(self, *sides: int) -> list[int]:
        """Tokens along the width and the height."""
        if max(sides) / min(sides) > MAX_RATIO:
            raise UnusableImage(
                f"is over {MAX_RATIO} times as long as it is wide, which this model does not take. "
                "Cut it into parts, or add a margin."
            )
        cell, area = self.patch * self._merge, math.prod(sides)
        nearest = [round(side / cell) for side in sides]
        if math.prod(nearest) * cell**2 > self._most:
            return [
                max(1, math.floor(side / math.sqrt(area / self._most) / cell)) for side in sides
            ]
        if math.prod(nearest) * cell**2 < self._least:
            return [math.ceil(side * math.sqrt(self._least / area) / cell) for side in sides]
        return nearest


class PaddleOCRGrid(_OneGrid):
    token_defaults = {
        "image_token_id": 100295,
        "vision_start_token_id": 101305,
        "vision_end_token_id": 101306,
    }
    #: The coordinates of `Spotting:`, and the cells of a table.
    answer_tokens = r"<\|LOC_\w+\|>|<([eflux]cel|nl|[cr]hed|srow)>"

    def _as_given_there(self, patches: NDArray[Any], grid: Grid) -> NDArray[Any]:
        return patches.reshape(-1, 3, self.patch, self.patch)

    def _cells(self, *sides: int) -> list[int]:
        (width, height), cell = sides, self.patch * self._merge
        if height < cell:
            width, height = round(width * cell / height), cell
        if width < cell:
            width, height = cell, round(height * cell / width)
        return super()._cells(width, height)


class QwenGrid(_OneGrid):
    token_defaults = {
        "image_token_id": 151655,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
    }

    def _as_given_there(self, patches: NDArray[Any], grid: Grid) -> NDArray[Any]:
        """Cell by cell, and as a video of equal frames."""
        still = patches[cell_order(grid, self._merge)].reshape(len(patches), 3, 1, -1)
        return still.repeat(self._given.get("temporal_patch_size", 2), 2).reshape(len(patches), -1)


def cell_order(grid: Grid, merge: int) -> NDArray[np.int64]:
    """A grid's patches, with those that become one token together."""
    places = np.arange(math.prod(grid)).reshape(grid[0] // merge, merge, -1, merge)
    return places.transpose(0, 2, 1, 3).ravel()


# WAS-MODULE-DOC SmolVLM's and Idefics3's rule: an image is cut into square tiles, and shown whole
# once more.


_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Tiles(ImageProcessor):
    defaults = {
        "resample": Image.Resampling.LANCZOS,
        "rescale_factor": 1 / 255,
        "image_mean": 0.5,
        "image_std": 0.5,
        "do_image_splitting": True,
    }

    def batch_arrays(
        self, views: list[ResizedImage], patches: list[Any]
    ) -> dict[str, NDArray[Any]]:
        across = self._tile // self.patch
        tiles = np.concatenate(patches).reshape(-1, across, across, 3, self.patch, self.patch)
        whole = tiles.transpose(0, 3, 1, 4, 2, 5)
        return {"pixel_values": whole.reshape(1, -1, 3, self._tile, self._tile)}

    def size_settings(self) -> dict[str, Any]:
        return {"size": self._given["size"] | {"longest_edge": self._edge}}

    def _read(self, model: Mapping[str, Any], settings: DataArguments) -> None:
        self.patch, self.tag_ids = model["vision_config"]["patch_size"], [self.placeholder]
        self._tile = tile = self._given["max_image_size"]["longest_edge"]
        self._tokens = (tile // self.patch // model.get("scale_factor", 2)) ** 2
        self._edge = self._given["size"]["longest_edge"]
        if settings.max_pixels:
            self._edge = min(self._edge, max(1, math.isqrt(settings.max_pixels) // tile) * tile)

    def _layout(self, width: int, height: int) -> ImageLayout:
        rows, columns = self._tiling(self._scaled(width, height))
        run = self.tag[0] * self._tokens
        text = "".join(
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            + "\n" * (1 + (row == rows - 1))
            for row in range(rows)
        )
        encoded = self._encoder.encode(f"{text}{_AROUND}{_WHOLE}{run}{_AROUND}")
        ids, across = np.frombuffer(encoded, np.uint32).astype(np.int64), self._tile // self.patch
        grids = ((across, across),) * (rows * columns + 1)
        return ImageLayout(ids, np.flatnonzero(ids == self.placeholder), grids)

    def _frames(self, image: Image.Image) -> list[Image.Image]:
        # Each of these steps rounds, so none can be left out.
        image, tile = image.resize(self._scaled(*image.size), self._resample), self._tile
        rows, columns = self._tiling(image.size)
        if rows:
            image = image.resize((columns * tile, rows * tile), self._resample)
        corners = ((column * tile, row * tile) for row in range(rows) for column in range(columns))
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        return [*tiles, image.resize((tile, tile), self._resample)]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        short = _other_side(self._edge, width, height)
        short = max(1, short + short % 2)
        return (self._edge, short) if width >= height else (short, self._edge)

    def _tiling(self, size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns, which are 0 where the image is only shown whole."""
        long = math.ceil(max(size) / self._tile)
        if long == 1 or not self._given["do_image_splitting"]:
            return 0, 0
        short = max(1, math.ceil(_other_side(long * self._tile, *size) / self._tile))
        return (short, long) if size[0] >= size[1] else (long, short)


def _other_side(long: int, width: int, height: int) -> int:
    """In floating point and in this order, as the model's own processor rounds."""
    return int(long / (width / height) if width >= height else long * (width / height))
