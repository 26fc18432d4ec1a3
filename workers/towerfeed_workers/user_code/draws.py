"""Runs a user's Python functions so that each example's draws depend only on its seed.

A generator that a function holds is left alone until the function is seen to draw from it. Then it is seeded for each
example, and the call that drew is made again. So a generator that is never drawn from costs nothing for each example,
and a table that a function draws once, on first use, is the same on every worker.
"""

import collections
import contextlib
import hashlib
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from towerfeed_protos.functions import tokenisers
from towerfeed_workers.user_code import generators, global_rng, trainers_generators
from towerfeed_workers.user_code.generator_search import Found, Link, Search

_Result = TypeVar("_Result")
_RUNS_MAX = 8  # of one call. Before the last, every generator counts as drawn from.
_EXCUSES_MAX = 3  # after which a generator that its function always reseeds is no longer watched
_MASK = (1 << 64) - 1


class _Held:
    """One generator that the functions hold. `own` is the generator itself, or the job's copy of the trainer's."""

    def __init__(self, found: Found, name: str, search: Search) -> None:
        self.found, self.name = found, name
        is_trainers = found.is_imported and global_rng.in_trainer()
        # An op can be handed another torch.Generator, but a call of the generator's own methods cannot be redirected.
        self.is_redirected = is_trainers and generators.is_torchs(found.generator) and not search.reseeds_torch
        self.has_stand_in = is_trainers and trainers_generators.can_stand_in(found)
        self.is_borrowed = is_trainers and not self.is_redirected and not self.has_stand_in
        self.own = generators.copy_of(found.generator) if is_trainers and not self.is_borrowed else found.generator
        self.put_aside = generators.state_of(self.own) if self.is_borrowed else None  # of whoever is not drawing
        self.seed = generators.seeder(self.own)
        # The name sets its seeds apart from other generators', whichever of those a worker has met so far.
        self.salts: tuple[int, ...] = struct.unpack("<4Q", hashlib.sha256(ascii(name).encode()).digest())

    def change_hands(self) -> None:
        """Swaps a borrowed generator's state between the trainer's and the job's."""
        state, self.put_aside = self.put_aside, generators.state_of(self.own)
        generators.set_state(self.own, state)


class Draws:
    """The generators that some stages may draw from: the global ones, and those that their functions hold."""

    def __init__(
        self,
        functions: Sequence[tuple[int, object]],
        on_unseeded: Callable[[str], None],
        on_draw: Callable[[str], None] | None,
    ) -> None:
        """
        Args:
            functions: Each stage's function or dataset, after the stage's number.
            on_unseeded: Is told, once, of a source of randomness that cannot be seeded.
            on_draw: Is given for stages that must not draw, whose held generators are then watched and not seeded. It
                takes the name of one that was drawn from.
        """
        self.tokenisers: list[Any] = []  # that the functions hold
        self._functions, self._on_unseeded, self._on_draw = functions, on_unseeded, on_draw
        self._held: list[_Held] = []
        self._seeded: list[_Held] = []
        self._drawn: set[str] = set()  # the names of the generators to seed
        self._known: set[str] = set()
        self._excuses: collections.Counter[str] = collections.Counter()
        self._anchors: list[tuple[Any, Any]] = []  # each imported place above a generator, and what it last held
        self._calls = 0

    def seed(self, first: int, second: int) -> None:
        """Seeds the generators for one example, from two 64-bit words. Call it within `run`."""
        global_rng.seed(first, second)
        for held in self._seeded:
            a, b, c, d = held.salts
            one, two = (first ^ a) * (b | 1), (second ^ c) * (d | 1)
            held.seed((one ^ one >> 64) & _MASK, (two ^ two >> 64) & _MASK)

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Returns `call()`, which runs the functions. It may be called again, so it must not spoil its input."""
        self._calls += 1
        if self._calls == 1 or any(global_rng.original(place.current()) is not held for place, held in self._anchors):
            self._search()  # the trainer, or another job that has the same class, has replaced a generator's holder
        suspects: set[str] = set()
        for runs_left in range(_RUNS_MAX, 1, -1):
            if runs_left == 2 and not self._on_draw:
                self._wake({held.name for held in self._held})
            had_torch, modules = "torch" in sys.modules, len(sys.modules)
            with self._apart():
                before = self._marks()
                try:
                    result, error = [call()], None
                except Exception as raised:  # which an unseeded draw may have caused
                    result, error = [], raised
                drawn = {name for name, mark in self._marks().items() if mark != before[name]}
            # A function may make its generators, or import them, on first use.
            is_due = runs_left == _RUNS_MAX and self._calls.bit_count() == 1
            new = self._search() if is_due or len(sys.modules) != modules else set()
            again = self._judge(drawn, suspects) if self._on_draw else self._wake(drawn | new)
            if not again and not new and had_torch == ("torch" in sys.modules):
                self._anchors = [(place, global_rng.original(place.current())) for place, _ in self._anchors]
                if error:
                    raise error
                return result[0]
        with self._apart():
            return call()

    def _search(self) -> set[str]:
        """Looks for the generators anew. Returns the names that it has not seen before."""
        search, before = Search(self._functions), {id(held.found.generator): held for held in self._held}
        if any(map(tokenisers.samples, search.tokenisers)) and not any(map(tokenisers.samples, self.tokenisers)):
            self._on_unseeded(tokenisers.SAMPLING)
        self.tokenisers = search.tokenisers
        self._held, names = [], collections.Counter[str]()
        for found in search.found:
            if held := before.get(id(found.generator)):
                held.found = found
            else:
                names[name := found.name] += 1  # the members of a set have one path
                held = _Held(found, name + "'" * (names[name] - 1), search)
            self._held.append(held)
        above = {place for found in search.found for place in found.places[0].path()}
        links = (place for place in above if place.is_imported and place.link in (Link.ITEM, Link.ATTRIBUTE))
        self._anchors = [(place, global_rng.original(place.current())) for place in links]
        new = {held.name for held in self._held} - self._known
        self._known |= new
        self._wake(set())
        return new

    def _wake(self, names: set[str]) -> bool:
        """Seeds these generators from now on. Returns whether there are any."""
        self._drawn |= names
        self._seeded = [held for held in self._held if held.name in self._drawn]
        return bool(names)

    def _marks(self) -> dict[str, object]:
        watched = (one for one in self._held if one.name not in self._drawn and self._excuses[one.name] < _EXCUSES_MAX)
        return {held.name: generators.mark_of(held.own) for held in watched}

    def _judge(self, drawn: set[str], suspects: set[str]) -> bool:
        """Reports each generator whose state changes in two runs of one call. Returns whether to run again.

        A generator that the function reseeds, or draws from only on first use, stays as the first run left it.
        """
        assert self._on_draw
        for name in sorted(drawn & suspects):
            self._on_draw(f"the generator {name.lstrip('0123456789').removeprefix('.') or 'that it is a method of'}")
            self._excuses[name] = _EXCUSES_MAX
        fresh = drawn - suspects
        self._excuses.update(fresh)
        suspects.update(fresh)
        return bool(fresh)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Keeps the block's draws away from the trainer's generators, if this is the trainer's process."""
        if not global_rng.in_trainer():
            yield
            return
        for held in self._held:
            if held.has_stand_in:
                trainers_generators.stand_in(held.found)
        copies = {id(held.found.generator): held.own for held in self._held if held.has_stand_in}
        redirected = [(held.found.generator, held.own) for held in self._held if held.is_redirected]
        borrowed = [held for held in self._held if held.is_borrowed]
        for held in borrowed:
            held.change_hands()
        try:
            with trainers_generators.drawing_from(copies), global_rng.torch_apart(redirected):
                yield
        finally:
            for held in reversed(borrowed):
                held.change_hands()
