"""A conversation's pictures, put among its tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from erniekit.data.pictures.finder import Finder, named
from erniekit.data.pictures.picture import Unusable
from erniekit.data.pictures.processor import Processor, View
from erniekit.data.pictures.stamps import Sighting, stamped, tag_places
from erniekit.data.rows.conversation import Conversation
from erniekit.data.rows.pictures import numbers_in
from erniekit.data.text.dialect import NotRendered
from erniekit.data.text.vocabulary import Ids
from erniekit.errors import DataError


class Gallery(NamedTuple):
    finder: Finder
    processor: Processor

    def expect(self, conversations: Iterable[Conversation]) -> None:
        self.finder.expect(picture for one in conversations for picture in one.pictures)

    def views_before(self, conversation: Conversation, end: int) -> list[View]:
        """Of the messages up to that one."""
        texts = (message.content for message in conversation.messages[:end])
        views = []
        for reference in (conversation.pictures[n] for text in texts for n in numbers_in(text)):
            try:
                views.append(self.processor.view(self.finder.find(reference)))
            except Unusable as problem:
                raise DataError(f"The picture {named(reference)} {problem}") from None
        return views

    def stamped(self, ids: Ids, views: Sequence[View]) -> tuple[Ids, list[Sighting]]:
        """`ids` have the template's tag for each of `views`."""
        tag = self.processor.tag_ids
        if len(tag_places(ids, [self.processor.placeholder])) > len(views):
            raise DataError(
                "The row's text or its template writes the model's token for a picture where "
                "there is none. Take that token out of keep_special_tokens, or mend the template."
            )
        if len(tag_places(ids, tag)) < len(views):
            raise NotRendered("a picture")
        return stamped(ids, tag, views)
