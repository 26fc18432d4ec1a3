"""Finds the random generators that a user's functions can reach, and the places that hold each one."""

import collections
import contextlib
import enum
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from towerfeed_protos.functions import bytecode, origins, tokenisers
from towerfeed_workers.user_code import generators, global_rng

_PLACES_MAX = 200_000
_SAMPLE_ITEMS = 256  # of a larger container, whose other items are searched only if these lead to a generator
_ATOMS = {type(None), bool, int, float, complex, str, bytes, np.ndarray}
_RESEEDING = {"manual_seed", "set_state"}


class Link(enum.Enum):
    """The way in which a holder holds a value."""

    ITEM = enum.auto()  # holder[key], also for the attributes and globals that lie in a dict
    ATTRIBUTE = enum.auto()
    BOUND = enum.auto()  # the holder is a method of the value
    FIXED = enum.auto()


@dataclass(eq=False, slots=True)
class Place:
    """One reference to a value, at the end of a path from a stage's function."""

    step: str  # the last part of the path, such as ".rng" or "[3]"
    value: Any
    link: Link = Link.FIXED
    holder: Any = None
    key: Any = None
    is_imported: bool = False  # the path leads through an imported module or a class, which no pickle has copied
    parent: "Place | None" = None

    def path(self) -> Iterator["Place"]:
        """Yields this place, and then each of those that lead to it."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    def current(self) -> Any:
        """Returns what an ITEM or an ATTRIBUTE holds now, or None if it is gone."""
        try:
            if self.link is Link.ITEM:
                return self.holder[self.key]
            return vars(self.holder)[self.key] if isinstance(self.holder, type) else getattr(self.holder, self.key)
        except (AttributeError, LookupError):
            return None


@dataclass
class Found:
    """One generator, and every place that holds it. The first place has the shortest path."""

    generator: Any
    places: list[Place] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The shortest path, which is the same in every process."""
        return "".join(place.step for place in reversed(list(self.places[0].path())))

    @property
    def is_imported(self) -> bool:
        return any(place.is_imported for place in self.places)


class Search:
    """One search through closures, attributes, containers, classes and the globals that the user's code names.

    Attributes:
        found: The generators.
        tokenisers: Those of Hugging Face, each of which has a generator in compiled code.
        reseeds_torch: Whether a function of the user's may set the state of a `torch.Generator` itself.
    """

    def __init__(self, functions: Iterable[tuple[int, object]]) -> None:
        """`functions` has each stage's function or dataset, after the stage's number."""
        self.reseeds_torch = False
        self.tokenisers: list[Any] = []
        self._found: dict[int, Found] = {}
        self._seen: dict[tuple[int, bool], Place] = {}
        self._sampled: list[Place] = []
        self._walk(Place(str(number), function) for number, function in functions)
        while fruitful := self._take_fruitful():
            self._walk(itertools.chain.from_iterable(_below(place, _items(place.value, None)) for place in fruitful))
        self.found = list(self._found.values())

    def _take_fruitful(self) -> list[Place]:
        """Removes and returns the sampled containers in which a generator has been found."""
        above = {place for found in self._found.values() for place in found.places[0].path()} if self._sampled else ()
        fruitful = [place for place in self._sampled if place in above]
        self._sampled = [place for place in self._sampled if place not in above]
        return fruitful

    def _walk(self, start: Iterable[Place]) -> None:
        todo = collections.deque(itertools.islice(start, _PLACES_MAX))
        while todo:
            place = todo.popleft()
            value = place.value = global_rng.original(place.value)
            if generators.is_generator(value):
                self._found.setdefault(id(value), Found(value)).places.append(place)
                continue
            if tokenisers.is_tokeniser(value):
                self.tokenisers.append(value)
            place.is_imported |= origins.is_imported(value) or issubclass(type(value), type)
            if (id(value), place.is_imported) not in self._seen and len(self._seen) + len(todo) < _PLACES_MAX:
                self._seen[id(value), place.is_imported] = place
                with contextlib.suppress(RuntimeError):  # with workers=0, the trainer may be changing a container
                    todo += _below(place, self._parts(place))

    def _parts(self, place: Place) -> Iterator[Place]:
        value, kind = place.value, type(place.value)
        if kind is types.FunctionType:
            yield from self._function_parts(value)
        elif kind is types.MethodType or kind is types.BuiltinMethodType:
            yield Place("", value.__self__, Link.BOUND, value)
            yield Place("", getattr(value, "__func__", None))
        elif issubclass(kind, type):
            yield from _class_parts(value)
        elif not issubclass(kind, types.ModuleType) and not origins.is_machinery(kind):
            if issubclass(kind, dict | list | tuple | set | frozenset | collections.deque):
                if len(value) > _SAMPLE_ITEMS:
                    self._sampled.append(place)
                yield from _items(value, _SAMPLE_ITEMS)
            yield from _object_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Place]:
        held = [Place(".__wrapped__", vars(function).get("__wrapped__"))]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                held.append(Place(f".{name}", cell.cell_contents, Link.ATTRIBUTE, cell, "cell_contents"))
        yield from held
        if not origins.is_users_function(function):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            yield Place(f".{name}", getattr(function, name), Link.ATTRIBUTE, function, name)
        yield from _entries(vars(function), sorted(vars(function)))
        reading = bytecode.read(function.__code__)
        self.reseeds_torch |= function.__name__ != "__init__" and not _RESEEDING.isdisjoint(reading.words)
        named = list(_entries(function.__globals__, reading.globals))
        yield from named
        for module in bytecode.modules_used(function, [place.value for place in (*held, *named)]):
            if origins.is_users_module(module):
                for place in _entries(vars(module), sorted(reading.words)):
                    place.step, place.is_imported = f".{module.__name__}{place.step}", True
                    yield place


def _below(parent: Place, parts: Iterable[Place]) -> Iterator[Place]:
    for place in parts:
        if type(place.value) not in _ATOMS:
            place.parent, place.is_imported = parent, place.is_imported or parent.is_imported
            yield place


def _entries(names: dict[str, Any], wanted: Iterable[str]) -> Iterator[Place]:
    return (Place(f".{name}", names[name], Link.ITEM, names, name) for name in wanted if name in names)


def _items(container: Any, count: int | None) -> Iterator[Place]:
    """Yields all of a container's items, or about `count` of them."""
    if isinstance(container, dict):
        for number, (key, value) in enumerate(itertools.islice(dict.items(container), count)):
            yield Place(f"[{key!r}]" if type(key) in (str, int) else f"[#{number}]", value, Link.ITEM, container, key)
    elif isinstance(container, set | frozenset):
        yield from (Place("[]", value) for value in itertools.islice(container, count))
    else:
        base: Any = next(kind for kind in (list, tuple, collections.deque) if isinstance(container, kind))
        size = base.__len__(container)  # a dataset may be a list whose own methods load examples
        for index in range(0, size, -(-size // count) if count and size else 1):
            if type(value := base.__getitem__(container, index)) not in _ATOMS:
                yield Place(f"[{index}]", value, Link.ITEM, container, index)


def _class_parts(kind: type) -> Iterator[Place]:
    """Yields all that a user's class holds. Of a library's class, it yields only generators."""
    for owner in kind.__mro__[:-1]:
        is_users = origins.is_users_class(owner)
        for name, value in sorted(vars(owner).items()):
            if is_users or generators.is_generator(value):
                yield Place(f".{name}", value, Link.ATTRIBUTE, owner, name)


def _object_parts(value: Any) -> Iterator[Place]:
    kind: Any = type(value)
    if kind.__module__ != "builtins":
        yield Place(".__class__", kind)
    attributes = origins.attributes(value)
    yield from _entries(attributes, sorted(filter(lambda name: isinstance(name, str), attributes)))
    for name, member in _members(kind):
        with contextlib.suppress(AttributeError):
            yield Place(f".{name}", member.__get__(value), Link.ATTRIBUTE, value, name)
    if kind.__module__.startswith("tensorflow.") and hasattr(kind, "python_function"):
        yield Place("", value.python_function)


@functools.lru_cache(maxsize=1024)
def _members(kind: type) -> list[tuple[str, Any]]:
    """Returns a class's `__slots__`, and their like in classes such as `functools.partial` and `property`."""
    pairs = (pair for owner in kind.__mro__ for pair in sorted(vars(owner).items()))
    return [(name, one) for name, one in pairs if isinstance(one, types.MemberDescriptorType) and name != "__dict__"]
