"""SmolVLM's and Idefics3's rule: a picture is cut into square tiles, and shown whole once more."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from erniekit.config import DataArguments
from erniekit.data.pictures.processor import Layout, Processor, View

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Tiles(Processor):
    defaults = {
        "resample": Image.Resampling.LANCZOS,
        "rescale_factor": 1 / 255,
        "image_mean": 0.5,
        "image_std": 0.5,
        "do_image_splitting": True,
    }

    def batch_arrays(self, views: list[View], patches: list[Any]) -> dict[str, NDArray[Any]]:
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

    def _layout(self, width: int, height: int) -> Layout:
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
        return Layout(ids, np.flatnonzero(ids == self.placeholder), grids)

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
        """Rows and columns, which are 0 where the picture is only shown whole."""
        long = math.ceil(max(size) / self._tile)
        if long == 1 or not self._given["do_image_splitting"]:
            return 0, 0
        short = max(1, math.ceil(_other_side(long * self._tile, *size) / self._tile))
        return (short, long) if size[0] >= size[1] else (long, short)


def _other_side(long: int, width: int, height: int) -> int:
    """In floating point and in this order, as the model's own processor rounds."""
    return int(long / (width / height) if width >= height else long * (width / height))
