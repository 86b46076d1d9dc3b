"""ShareGPT's list of messages. Their `from` and `value` are understood in every list."""

from erniekit.data.rows.formats.messages import Messages


class ShareGPT(Messages):
    markers = sufficient = ("conversations",)
