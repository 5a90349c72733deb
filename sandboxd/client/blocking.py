"""One coroutine serves both clients.

The asyncio client awaits it. The blocking client's transport blocks where the other would suspend, so there
the coroutine runs to its end in one step, with no event loop. Shared code therefore awaits only its
transport, and calls another shared method through the base class: `await BaseClient.destroy(client, id)`.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import closing, suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
_SHARED: set[object] = set()


class Awaiting:
    """A class whose `shared` methods are awaited."""


class Blocking:
    """A class whose `shared` methods block."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in inspect.getmembers(cls, inspect.iscoroutinefunction):
            if method in _SHARED:
                setattr(cls, name, _blocking(method, cls))


class Shared(Protocol[P, T]):
    """How a type checker sees a `shared` method."""

    @overload
    def __get__(
        self, instance: None, owner: type
    ) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...


def shared(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Shared[P, T]:
    _SHARED.add(method)
    return cast(Shared[P, T], method)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    with closing(coroutine):
        try:
            coroutine.send(None)
        except StopIteration as end:
            return cast(T, end.value)
    raise TypeError("the blocking client cannot wait for an async source; use AsyncClient")


def iterate(pieces: AsyncGenerator[T, None]) -> Iterator[T]:
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield finish(pieces.asend(None))
    finally:
        finish(pieces.aclose())


def _blocking(method: Callable[P, Coroutine[Any, Any, T]], owner: type) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        return finish(method(*arguments, **options))

    call.__module__, call.__qualname__ = owner.__module__, f"{owner.__name__}.{method.__name__}"  # for pickle
    return call
