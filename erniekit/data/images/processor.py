"""The base class of image processors, which turn an image into tokens and pixel values."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from erniekit import hub, registry
from erniekit.config import DataArguments
from erniekit.data.images.files import ImageFile
from erniekit.data.tokenization.encoder import TextEncoder
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.errors import ConfigError
from erniekit.utils.files import json_digest, read_json
from erniekit.utils.process import usable_cores

# WAS-MODULE-DOC How a family turns an image into tokens and pixels. Each rule has a line in
# registry.py.


#: Rows and columns of patches, which attend to each other.
Grid = tuple[int, int]
_ALWAYS_DONE = ("do_resize", "do_rescale", "do_normalize")


class ImageLayout(NamedTuple):
    """Of any image of one size."""

    #: Its run of tokens, with the markers.
    ids: NDArray[np.int64]
    #: Where the placeholders are in that.
    slots: NDArray[np.int64]
    grids: tuple[Grid, ...]
    #: [3, tokens] from the run's start, or None where a token's position is its depth.
    positions: NDArray[np.int64] | None = None


class ResizedImage(NamedTuple):
    """An image as one model is given it."""

    image: ImageFile
    layout: ImageLayout
    processor: "ImageProcessor"
    #: The row that has it, as `file:line`.
    place: str = ""

    @property
    def key(self) -> bytes:
        """Equal where the model sees the same."""
        return self.image.digest + repr(self.layout.grids).encode()

    def patches(self) -> NDArray[np.float32]:
        """[patches, channels x side x side], grid by grid and row by row."""
        return self.processor.patches(self.image.load(self.place))


class ImageProcessor:
    """`model` is the content of config.json, and `given` that of the image processor's file."""

    #: Those of its class in `transformers`.
    defaults: Mapping[str, Any] = {}
    #: Those of its model's config class there, for the keys that name tokens.
    token_defaults: Mapping[str, int] = {}
    #: A pattern of the special tokens that are part of its answers, and so always kept.
    answer_tokens = ""
    #: Whether a token has three positions: time, row and column.
    has_three_positions = False
    #: The side of a patch, in pixels.
    patch: int
    #: The tokens that a template writes for an image.
    tag_ids: list[int]

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: Mapping[str, Any],
        given: Mapping[str, Any],
        settings: DataArguments,
    ) -> None:
        self._tokenizer, self._given = tokenizer, {**self.defaults, **given}
        model = {**self.token_defaults, **{k: v for k, v in model.items() if v is not None}}
        self.placeholder: int = model["image_token_id"]
        self._resample = Image.Resampling(self._given["resample"])
        self._read(model, settings)
        self.fingerprint = json_digest([self._given, self.tag_ids, self.patch])
        #: What else of config.json decides an image's tokens.
        self.scale_factor = model.get("scale_factor")
        self.layout = lru_cache(1024)(self._layout)

    @cached_property
    def tag(self) -> list[str]:
        texts = {token.id: text for text, token in self._tokenizer.added_tokens.items()}
        if missing := [number for number in self.tag_ids if number not in texts]:
            raise ConfigError(
                f"The config.json of {self._tokenizer.name} names the token {missing[0]} for "
                "images, and its tokenizer has no such special token. Fetch the model again."
            )
        return [texts[number] for number in self.tag_ids]

    def view(self, image: ImageFile, place: str = "") -> ResizedImage:
        """May raise Unusable."""
        return ResizedImage(image, self.layout(image.width, image.height), self, place)

    def patches(self, image: Image.Image) -> NDArray[np.float32]:
        side, parts = self.patch, []
        for frame in map(np.asarray, self._frames(image)):
            cut = frame.reshape(frame.shape[0] // side, side, -1, side, 3)
            parts.append(cut.transpose(0, 2, 4, 1, 3).reshape(-1, 3, side * side))
        mean, spread = (
            np.reshape(self._given[key], (-1, 1)) for key in ("image_mean", "image_std")
        )
        values = np.concatenate(parts) * (self._given["rescale_factor"] / spread).astype(np.float32)
        values -= (mean / spread).astype(np.float32)
        return values.reshape(len(values), -1)

    def batch_arrays(
        self, views: list[ResizedImage], patches: list[Any]
    ) -> dict[str, NDArray[Any]]:
        """A reader's images, under the names and in the shapes that `transformers` has."""
        raise NotImplementedError

    def size_settings(self) -> dict[str, Any]:
        """The keys of the image processor's file with which it scales as this one does."""
        raise NotImplementedError

    def _read(self, model: Mapping[str, Any], settings: DataArguments) -> None:
        """Sets `patch` and `tag_ids`."""
        raise NotImplementedError

    def _layout(self, width: int, height: int) -> ImageLayout:
        raise NotImplementedError

    def _frames(self, image: Image.Image) -> list[Image.Image]:
        """One for each grid."""
        raise NotImplementedError

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self._tokenizer, self.tag)


def has_vision_encoder(folder: Path) -> bool:
    """Whether a tokenizer's folder is that of a model that takes images."""
    return _model_settings(folder).get("model_type") in registry.PROCESSORS


def load_image_processor(tokenizer: Tokenizer, settings: DataArguments) -> ImageProcessor | None:
    if not has_vision_encoder(tokenizer.folder):
        return None
    model, folder = _model_settings(tokenizer.folder), hub.processor_folder(tokenizer.name)
    own, joint = (_json(folder / name) for name in hub.PROCESSOR_FILES)
    given = {k: v for k, v in (joint.get("image_processor") or own).items() if v is not None}
    try:
        if off := [key for key in _ALWAYS_DONE if not given.get(key, True)]:
            raise ConfigError(
                f"The image processor of {tokenizer.name} has {off[0]} off, which is not "
                "implemented. Turn it on in a copy of the model's folder."
            )
        return registry.load(registry.PROCESSORS[model["model_type"]])(
            tokenizer, model, given, settings
        )
    except KeyError as error:
        raise ConfigError(
            f"The config.json or {hub.PROCESSOR_FILES[0]} of {tokenizer.name} lacks {error}. "
            "Restore the file."
        ) from None


def _model_settings(folder: Path) -> dict[str, Any]:
    return _json(folder / "config.json") or _json(folder / hub.BASE_CONFIG)


def _json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


_MOST_THREADS = 8

#: By a view's key.
Decoding = dict[bytes, Future[NDArray[np.float32]]]


def start_decoding(views: Iterable[ResizedImage]) -> Decoding:
    """Pixels that are made ahead, in threads. Pillow and NumPy let others run meanwhile."""
    distinct = {view.key: view for view in views}
    return {key: _threads(os.getpid()).submit(view.patches) for key, view in distinct.items()}


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "images")
