"""A row's images. In a message's text, each is one character that no valid record has."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from erniekit.data.formats.conversation import Conversation, Message
from erniekit.data.formats.fields import Fields, Unwanted, no_media
from erniekit.data.formats.unsupported import IMAGE_SIZES
from erniekit.data.formats.values import is_blank, structure_of
from erniekit.data.sources.excel import PASTED_IMAGES
from erniekit.data.sources.label_files import IMAGE_SUFFIXES
from erniekit.data.sources.memory import as_a_file, is_a
from erniekit.errors import DataError
from erniekit.utils.text import counted, excerpt

MAX_IMAGES = 256
#: The fields that list a row's images.
IMAGE_FIELDS = (
    "images",
    "image",
    "image_urls",
    "image_url",
    "image_paths",
    "image_path",
    PASTED_IMAGES,
)
#: The types of a part that is an image.
IMAGE_PARTS = ("image", "image_url", "input_image")
TAG = "<image>"

# Halves of surrogate pairs. The first awaits the next of the listed images.
_PLACE, _FIRST_MARK = "\ud801", 0xD802
MARKS = re.compile(f"([{chr(_FIRST_MARK)}-{chr(_FIRST_MARK + MAX_IMAGES)}])")


def numbers_in(text: str) -> list[int]:
    """Of the row's images, in the order in which the text has them."""
    return [ord(mark) - _FIRST_MARK for mark in MARKS.findall(text)]


def mark_of(given: Any, fields: Fields, name: str) -> str:
    """Adds an image to the row's."""
    if (images := fields.notes.images) is None:
        raise Unwanted(f"{no_media(name)} Remove the row.", name)
    if isinstance(given, dict):
        options = fields.inner(given, name)
        for key in filter(options.has, (*IMAGE_SIZES, "detail")):
            if key != "detail" or options[key] == "low":
                options.refuse(key, "sizes an image, which the setting max_pixels does here.")
    if (reference := _reference(given, name)) not in images:
        images.append(reference)
    _check_count(len(images))
    return chr(_FIRST_MARK + images.index(reference))


def read_image_part(part: Fields, kind: str) -> str:
    given = part.first(("image", "image_url", "url", "path", "source", "value"))
    if part.peek("detail") != "low":
        part.get("detail")
    return _PLACE if is_blank(given) else mark_of(given, part, kind)


def listed_images(fields: Fields) -> list[str]:
    """Begins the reading of a row that may have images. Returns the marks of those it lists."""
    fields.notes.images = []
    if not (names := list(filter(fields.has, IMAGE_FIELDS))):
        return []
    # Many sets have an image's former path beside the image itself.
    for other in names[1:]:
        if not other.endswith(("_url", "_urls", "_path", "_paths")) and not _same(
            fields, other, names[0]
        ):
            raise Unwanted(f"The row has both '{names[0]}' and '{other}'. Keep one.", other)
        fields.hide(other)
    given = structure_of(fields[names[0]])
    given = given if isinstance(given, list | tuple) else [given]
    _check_count(len(given))
    return [mark_of(one, fields, names[0]) for one in given]


def with_images(conversation: Conversation, listed: list[str]) -> Conversation:
    """The listed images go to the parts that await one, or else to the tags, or else first."""
    messages = conversation.messages
    askers = [n for n, message in enumerate(messages) if message.role in ("user", "tool")]
    places = sum(message.content.count(_PLACE) for message in messages)
    tags = sum(messages[n].content.count(TAG) for n in askers)
    spelled, count = (_PLACE, places) if places or not listed else (TAG, tags)
    if count and count != len(listed):
        what = counted(count, "image part" if places else f"{TAG} tag")
        raise DataError(
            f"The row has {what} and {counted(len(listed), 'image')}. Give one for each."
        )
    if any(TAG in m.content for n, m in enumerate(messages) if spelled != TAG or n not in askers):
        remark = f"The row spells {TAG} and has no image for it, so that is read as plain text."
        conversation.notes.remarks.append(remark)
    for message in messages:
        has_one = _PLACE in message.content or MARKS.search(message.content + message.reasoning)
        if has_one and message.role not in ("user", "tool"):
            raise DataError(f"The {message.role} message has an image. Give it to the user.")
    messages, marks = [*messages], iter(listed)
    for number in askers if count else ():
        filled = re.sub(spelled, lambda _: next(marks), messages[number].content)
        messages[number] = replace(messages[number], content=filled)
    # The list may only repeat what parts have named.
    if unplaced := [mark for mark in listed if not any(mark in m.content for m in messages)]:
        messages = _with_images_first(messages, "".join(unplaced))
    _check_count(sum(len(numbers_in(message.content)) for message in messages))
    return replace(conversation, messages=messages, images=conversation.notes.images or [])


def refuse_unread_images(fields: Fields) -> None:
    """For a row that has been read, and has none."""
    for name in fields.unread():
        given = fields.peek(name)
        given = given[0] if isinstance(given, list) and given else given
        if isinstance(given, str) and given.strip().lower().endswith(IMAGE_SUFFIXES):
            fields.refuse(name, "names an image, and the row has none.")
            fields.notes.suggested[name] = {"image": fields.spelled[name]}


def _with_images_first(messages: list[Message], marks: str) -> list[Message]:
    first = next((n for n, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise DataError("The row has an image and no user's message. Add the question.")
    asking = replace(messages[first], content=marks + messages[first].content)
    return [*messages[:first], asking, *messages[first + 1 :]]


def _reference(given: Any, name: str) -> str | bytes:
    """A path, an address or data URI, or the content of a file."""
    if isinstance(given, dict):
        if given.get("type") == "base64":  # As Anthropic has it.
            return f"data:;base64,{given.get('data')}"
        given = next(filter(None, map(given.get, ("bytes", "path", "url"))), given)
    if isinstance(given, str | Path) and str(given).strip():
        return str(given).strip()
    if is_a(given, "PIL.Image", "Image"):
        given = as_a_file(given)
    if isinstance(given, bytes) and given:
        return given
    raise DataError(f"An image in '{name}' is {excerpt(given)}. Give a path or a data URI.")


def _same(fields: Fields, *names: str) -> bool:
    first, second = (structure_of(fields.peek(name)) for name in names)
    return first == second or [first] == second


def _check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise DataError(f"The row is over the limit of {MAX_IMAGES} images. Split it.")
