"""Chance in OpenSpiel's games, and how a seed reaches it."""

import copy
import functools
import random
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyspiel

CHANCE = int(pyspiel.PlayerId.CHANCE)


@functools.cache
def _default_seed(name: str) -> int | None:
    """The default `rng_seed` of a game that samples chance inside, and None for any other."""
    kinds = (kind for kind in pyspiel.registered_games() if kind.short_name == name)
    return next((kind.parameter_specification.get("rng_seed") for kind in kinds), None)


def _games_within(parameters: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The parameters of a game, and of any game that it is built around."""
    yield parameters
    for value in parameters.values():
        if isinstance(value, dict):
            yield from _games_within(value)


class SavedChance(NamedTuple):
    random_state: tuple[Any, ...]
    sampler: Any


class Chance:
    """Samples a game's chance, whether the game lists the outcomes or draws them inside.

    Attributes:
        drawn: If it draws them inside, its history does not tell what was drawn. Then this holds
            the latest game's first state and those that chance led to, by their `move_number`.
    """

    def __init__(self, game: pyspiel.Game, sampler: Any) -> None:
        self.drawn: dict[int, pyspiel.State] = {}
        self._draws_inside = game.get_type().chance_mode.name == "SAMPLED_STOCHASTIC"
        self._game = game
        self._random = random.Random()
        self._sampler = sampler
        self._saved: SavedChance | None = None
        """The latest snapshot, until chance moves on. Making one takes as long as a move."""
        self._parameters = game.get_parameters() | {"name": game.get_type().short_name}
        # A nested game lists only the parameters that were given, so its type must tell.
        games = [
            (each, _default_seed(each.get("name"))) for each in _games_within(self._parameters)
        ]
        self._seedable = [each for each, default in games if default is not None]
        # Until `reset` is given a seed, one that the user put in the parameters stands.
        self._own_seed = any(each.get("rng_seed", default) != default for each, default in games)

    def new_state(self, seed: int | None) -> pyspiel.State:
        if seed is not None:
            self._seed(seed)
        if self._seedable and not self._own_seed:
            # Such games keep their generator on the Game, so seeding means loading again.
            self._saved = None
            inner_seed = self._random.getrandbits(30) if seed is None else seed
            for parameters in self._seedable:
                parameters["rng_seed"] = inner_seed
            given = dict(self._parameters)
            self._game = pyspiel.load_game(given.pop("name"), given)
        state = self._game.new_initial_state()
        if self._draws_inside:
            self.drawn = {}
            self.note(state)
        return state

    def note(self, state: pyspiel.State) -> None:
        """Keeps a state in `drawn`, if a history could not lead to it again."""
        if self._draws_inside:
            self.drawn[state.move_number()] = state.clone()

    def snapshot(self) -> SavedChance:
        if self._saved is None:
            if self._seedable:
                raise TypeError(
                    f"A snapshot cannot copy {self._game}, which draws from a generator that "
                    "OpenSpiel keeps hidden. Replay its actions after reset(seed=...) instead."
                )
            self._saved = SavedChance(self._random.getstate(), copy.deepcopy(self._sampler))
        return self._saved

    def restore(self, saved: SavedChance, seed: int | None) -> None:
        if saved is not self._saved:
            self._random.setstate(saved.random_state)
            self._sampler = saved.sampler and copy.deepcopy(saved.sampler)
            self._saved = saved
        if seed is not None:
            self._seed(seed)

    def get_seed_stream(self) -> SavedChance:
        """All that the chance of later games follows from. Unlike `snapshot`, any game has it."""
        return SavedChance(self._random.getstate(), copy.deepcopy(self._sampler))

    def set_seed_stream(self, saved: SavedChance) -> None:
        self.restore(saved, None)
        self._saved = None

    def _seed(self, seed: int) -> None:
        self._saved = None
        self._random.seed(seed)
        self._own_seed = False
        if self._sampler is None or type(self._sampler).__module__.startswith("open_spiel."):
            self._sampler = None  # OpenSpiel's own only stands for a seed, and this one is newer
        elif hasattr(self._sampler, "seed"):
            self._sampler.seed(seed)
        else:
            warnings.warn(
                "The chance_event_sampler has no seed() method, so a seed does not fix its draws.",
                stacklevel=1,
            )

    def resolve(self, state: pyspiel.State) -> int:
        """Plays chance nodes, and returns the player that follows them."""
        while (player := state.current_player()) == CHANCE:
            self._saved = None
            if self._sampler is not None:
                outcome = self._sampler(state)
            else:
                remaining = self._random.random()
                for outcome, probability in state.chance_outcomes():  # noqa: B007
                    remaining -= probability
                    if remaining < 0:
                        break
            state.apply_action(outcome)
            if self._draws_inside:
                self.note(state)
        return player  # type: ignore[no-any-return]
