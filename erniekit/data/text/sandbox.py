"""Jinja's sandbox, with limits on how long a rendering takes and how much it writes."""

import functools
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 3
MAX_CHARS = 64_000_000
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0"))
# These are safe, and make nothing longer.
_TEXT_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip"))
_JINJAS_OWN = frozenset(("_loop_vars", "_block_vars"))
# Filters whose result is as long as a number says.
_PADDERS = ("center", "indent", "batch", "slice")
_SHORT_LOOP = 32
_PIECES_AT_ONCE = 64
_QUICK_SECONDS = 0.05


class OverLimit(Exception):
    """The argument completes "The template ..."."""


class _Spent(threading.local):
    """What this thread's rendering has used of the limits."""

    quick_until = slow_since = 0.0
    multiplied = 0


class Sandbox(ImmutableSandboxedEnvironment):
    """A template can only repeat by a loop or a call, so the clock is read at those."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {"_looped": self._looped, "_sized": _sized}
        for name in _PADDERS:
            self.filters[name] = _with_small_numbers(self.filters[name])
        self._spent = _Spent()

    def limited(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("_looped", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            if isinstance(assignment.node, nodes.Add | nodes.Concat):
                assignment.node = _through("_sized", assignment.node)
        template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        template.globals = dict(template.globals)  # A ChainMap is slow to walk.
        return template

    def render(self, template: jinja2.Template, context: Context) -> str:
        """Template.render, with a context that is made once: that is a third of its time."""
        self._spent.quick_until, self._spent.slow_since = time.monotonic() + _QUICK_SECONDS, 0
        self._spent.multiplied = 0
        context.vars.clear()
        pieces = template.root_render_func(context)
        written = list(islice(pieces, _PIECES_AT_ONCE))
        more, chars = written, 0
        while (chars := chars + sum(map(len, more))) <= MAX_CHARS and len(more) == _PIECES_AT_ONCE:
            more = list(islice(pieces, _PIECES_AT_ONCE))
            written += more
        _check_size(chars)
        return "".join(written)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins what a macro or a block wrote."""
        pieces = list(pieces)
        _check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        is_plain = type(function) is BuiltinMethodType and options.keys() <= _JINJAS_OWN
        if is_plain and type(function.__self__) is str and function.__name__ in _TEXT_METHODS:
            return function(*arguments)
        self._check_clock()
        for argument in arguments:
            _sized(argument)
            if type(argument) is int and isinstance(getattr(function, "__self__", None), str):
                _check_size(argument)  # As in `ljust`.
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            sizes = [len(side) if isinstance(side, Sized) else side for side in (left, right)]
            if isinstance(left, Sized) or isinstance(right, Sized):
                self._spent.multiplied += max(0, sizes[0] * sizes[1])
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left | right).bit_length()
            _check_size(bits * 1000)  # Long arithmetic is far slower than copying.
        _check_size(self._spent.multiplied)
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The same rules, with short cuts for the look-ups that templates spend their time on."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # As in `message.role`.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is LoopContext and attribute in _LOOP_COUNTERS) or (
            kind is str and attribute in _TEXT_METHODS
        ):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def _looped(self, items: Any) -> Any:
        if time.monotonic() > self._spent.quick_until:
            self._check_clock()
        return items if type(items) is list and len(items) <= _SHORT_LOOP else self._timed(items)

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._check_clock()
            yield item

    def _check_clock(self) -> None:
        """The limit is on the processor's time, so that a busy machine refuses no more."""
        if time.monotonic() > self._spent.quick_until:
            self._spent.slow_since = self._spent.slow_since or time.thread_time()
            if time.thread_time() - self._spent.slow_since > MAX_SECONDS:
                raise OverLimit(f"takes longer for one row than the limit of {MAX_SECONDS} seconds")


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _sized(value: Any) -> Any:
    if isinstance(value, str | list):
        _check_size(len(value))
    return value


def _with_small_numbers(function: Any) -> Any:
    def checked(*arguments: Any, **options: Any) -> Any:
        for argument in (*arguments, *options.values()):
            _check_size(argument if type(argument) is int else 0)
        return function(*arguments, **options)

    return functools.update_wrapper(checked, function)


def _check_size(chars: int) -> None:
    if chars > MAX_CHARS:
        raise OverLimit(f"writes more for one row than the limit of {MAX_CHARS:,} characters")
