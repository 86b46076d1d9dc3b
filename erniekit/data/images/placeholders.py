"""Images among tokens: their placeholder tokens in a sample, and their place in a batch."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from erniekit.data.formats.conversation import Conversation
from erniekit.data.formats.images import numbers_in
from erniekit.data.images.files import UnusableImage
from erniekit.data.images.loader import ImageLoader, named
from erniekit.data.images.processor import ImageProcessor, ResizedImage
from erniekit.data.tokenization.renderer import NotRendered
from erniekit.data.tokenization.vocabulary import ID_BYTES, Ids
from erniekit.errors import DataError

# WAS-MODULE-DOC Images among tokens.
#
# All images of a size have the same run of tokens. So until a model is given it, the run holds a
# stamp: numbers beyond any vocabulary, made from the image's content. Whatever compares or digests
# tokens then tells images apart, and a stamp that reaches a model by mistake fails loudly.
#
#     text, opening stamp, two more words of its digest, filling, text


#: A stamp's first number is from OPENS, and its others are from CONTINUES.
OPENS, CONTINUES = 2 << 30, 3 << 30
_DIGEST_WORDS = 3


class ImageSpan(NamedTuple):
    """An image in a sequence."""

    #: Of its run of tokens.
    start: int
    view: ResizedImage


class Revealed(NamedTuple):
    """A sequence as a model takes it."""

    ids: NDArray[np.int64]
    #: [3, tokens]
    positions: NDArray[np.int64]


def hash_tokens(view: ResizedImage) -> Ids:
    stamp = np.full(len(view.layout.ids), CONTINUES, np.uint32)
    stamp[0] = OPENS
    stamp[:_DIGEST_WORDS] += np.frombuffer(xxh3_128_digest(view.key), "<u4")[:_DIGEST_WORDS] >> 2
    return stamp.tobytes()


def whole_part(ids: Any, common: int) -> int:
    """Two images' stamps may begin alike by chance. `ids` differs from another at `common`."""
    while 0 < common < len(ids) and ids[common] >= CONTINUES:
        common -= 1
    return common


def stamped(
    ids: Ids, tag: Sequence[int], views: Sequence[ResizedImage]
) -> tuple[Ids, list[ImageSpan]]:
    """With each image's stamp in the place of the template's tag for it."""
    parts, image_spans, cursor, length = [], [], 0, 0
    for place, view in zip(tag_places(ids, tag), views):
        image_spans.append(ImageSpan(length + place - cursor, view))
        parts += [ids[cursor * ID_BYTES : place * ID_BYTES], hash_tokens(view)]
        cursor, length = place + len(tag), image_spans[-1].start + len(view.layout.ids)
    return b"".join([*parts, ids[cursor * ID_BYTES :]]), image_spans


def tag_places(ids: Ids, tag: Sequence[int]) -> list[int]:
    tokens = np.frombuffer(ids, np.uint32)
    starts = np.flatnonzero(tokens == tag[0]).tolist()
    return [start for start in starts if tokens[start : start + len(tag)].tolist() == [*tag]]


def revealed(tokens: NDArray[Any], image_spans: Sequence[ImageSpan]) -> Revealed:
    ids, positions = tokens.astype(np.int64), np.tile(np.arange(len(tokens)), (3, 1))
    for start, view in image_spans:
        end, offsets = start + len(view.layout.ids), view.layout.positions
        ids[start:end] = view.layout.ids
        if offsets is not None:
            positions[:, end:] += offsets.max() + 1 - (end - start)
            positions[:, start:end] = positions[0, start] + offsets
    return Revealed(ids, positions)


class ImageInputs(NamedTuple):
    """A conversation's images, put among its tokens."""

    image_loader: ImageLoader
    image_processor: ImageProcessor

    def expect(self, conversations: Iterable[Conversation]) -> None:
        self.image_loader.expect(image for one in conversations for image in one.images)

    def views_before(self, conversation: Conversation, end: int) -> list[ResizedImage]:
        """Of the messages up to that one."""
        texts = (message.content for message in conversation.messages[:end])
        views = []
        for reference in (conversation.images[n] for text in texts for n in numbers_in(text)):
            try:
                views.append(self.image_processor.view(self.image_loader.find(reference)))
            except UnusableImage as problem:
                raise DataError(f"The image {named(reference)} {problem}") from None
        return views

    def stamped(self, ids: Ids, views: Sequence[ResizedImage]) -> tuple[Ids, list[ImageSpan]]:
        """`ids` have the template's tag for each of `views`."""
        tag = self.image_processor.tag_ids
        if len(tag_places(ids, [self.image_processor.placeholder])) > len(views):
            raise DataError(
                "The row's text or its template writes the model's token for an image where "
                "there is none. Take that token out of keep_special_tokens, or fix the template."
            )
        if len(tag_places(ids, tag)) < len(views):
            raise NotRendered("an image")
        return stamped(ids, tag, views)


class PlacedImage(NamedTuple):
    """Where the images are among a batch's positions."""

    view: ResizedImage
    #: The positions that are its placeholders.
    places: NDArray[np.int64]
    #: Which of its features each takes. Generation may read an image in several passes.
    features: NDArray[np.int64]


def place_images(
    image_spans: Sequence[ImageSpan], part: slice, first: int
) -> Iterable[PlacedImage]:
    """For a part of a sequence that is laid out from position `first` on."""
    for start, view in image_spans:
        depths = start + view.layout.slots
        if len(features := np.flatnonzero((part.start <= depths) & (depths < part.stop))):
            yield PlacedImage(view, depths[features] + first - part.start, features)
