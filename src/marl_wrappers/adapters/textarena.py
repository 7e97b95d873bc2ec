"""TextArena's games, whose observations and actions are text."""

import contextlib
import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from marl_wrappers.adapters.base import PythonAdapter
from marl_wrappers.adapters.inspection import call_if_present
from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.errors import BackendError, suggest, whole_number
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import AnyText
from marl_wrappers.core.attributes import mark_remade
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.core.types import Agent, EnvType, ResetOptions
from marl_wrappers.stepping.adapter import SequentialAdapter, Turn

MAX_PLAYERS = 1024

# A game declares neither of the following, so its source is searched. Some download on import.
_USES_NETWORK = re.compile(r"\bnltk\b|EnglishDictionary|OpenRouter")
"""NLTK downloads word lists, also for TextArena's dictionary. OpenRouter is a model service."""
_DRAWS_FROM = {
    "random": re.compile(r"\brandom\b|\.seed\("),  # a game may hand its seed to another library
    "numpy.random": re.compile(r"(np|numpy)\.random"),
}

_keywords_of: "weakref.WeakKeyDictionary[object, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""For each game that was made from an id, the arguments of its class."""


def known_ids() -> list[str]:
    """Those that need no network, and that show their players text."""
    return sorted(
        name
        for name, spec in ENV_REGISTRY.items()
        if _shows_text(spec.default_wrappers or ()) and not _uses_network(spec)
    )


def resolve(name: str, env_type: EnvType | None) -> Callable[..., Raw]:
    """A function that makes the game, and that works in another process too."""
    if name not in ENV_REGISTRY:
        raise ValueError(f"TextArena has no game {name!r}.{suggest(name, known_ids())}")
    spec = ENV_REGISTRY[name]
    return _NetworkGame(spec) if _uses_network(spec) else functools.partial(_make, spec)


@dataclasses.dataclass(frozen=True, eq=False)
class _NetworkGame:
    """No `partial`, whose game the command would import to read the types of its arguments."""

    spec: Raw

    def __call__(self, /, allow_network: bool = False, **options: Any) -> Raw:
        if allow_network is not True:
            raise ValueError(
                f"TextArena's {self.spec.id} downloads word lists or calls a model service. If you "
                "want that, pass allow_network=True. `marl-wrappers list` shows the games that do "
                "neither."
            )
        return _make(self.spec, **options)


def _make(spec: Raw, /, allow_network: bool = False, **options: Any) -> Raw:
    ENV_REGISTRY.setdefault(spec.id, spec)  # a worker lacks those that the user has registered
    env = textarena.make(spec.id, **options)
    _keywords_of[_levels(env)[-1]] = spec.kwargs | options
    return env


class TextArenaAdapter(PythonAdapter, SequentialAdapter):
    """Makes the game and its wrappers anew for each episode. Both keep things through a `reset`.

    Attributes:
        draws_from: The modules whose global generators the game may use.
    """

    def __init__(self, env: Raw, num_players: int = 2) -> None:
        if whole_number("num_players", num_players) > MAX_PLAYERS:
            raise ValueError(f"num_players can be at most {MAX_PLAYERS}, not {num_players}.")
        self._agents = [f"player_{number}" for number in range(num_players)]
        texts = dict.fromkeys(self._agents, AnyText())
        super().__init__(texts, texts, env)
        self._levels = _levels(env)
        *self._wrappers, self._game = self._levels
        _check_playable(self._wrappers, self._game)
        self._keywords = _keywords_of.get(self._game)
        self._copied = self._levels if self._keywords is None else self._wrappers
        self._unplayed = AttributeCopy(self._copied, [self._game])
        mark_remade(env)
        self.draws_from = _generators_of(self._levels)
        self.metadata = {"deterministic": not self.draws_from}
        self._views: dict[Agent, str] = {}
        self._infos: Mapping[Agent, Any] = {}

    def reset(self, seed: int | None, options: ResetOptions) -> Turn:
        refuse_options(options, "TextArena's reset() takes none.")
        self._renew()
        count = len(self._agents)
        try:
            # A game without chance would only seed `random`, and so need its own on every move.
            self.environment.reset(count, seed if self.draws_from else None)
        except (AssertionError, ValueError) as error:
            if "player" not in str(error).lower():
                raise
            raise BackendError(
                f"The game does not start with num_players={count}: {error!r}. Make it with a "
                "number that it takes, as num_players=..."
            ) from error
        self._views = {}
        self._infos = {}
        return Turn(self._read_view())

    def step(self, action: str) -> Turn:
        mover = self._game.state.current_player_id
        done, info = self.environment.step(action)
        self._infos = {self._agents[mover]: info} if info else {}
        return Turn(None, self._finish()) if done else Turn(self._read_view())

    def observe(self, agent: Agent) -> tuple[str, None]:
        """Reading a view consumes it, so one that waits has the view of its latest turn."""
        return self._views.get(agent, ""), None

    def interrupt(self) -> Turn:
        self._finish(has_read=self._game.state.current_player_id)
        return Turn(None, truncated=True)

    def infos(self) -> Mapping[Agent, Any]:
        return self._infos

    def render(self) -> Raw:
        return call_if_present(self._game, "get_board_str")

    def close(self) -> None:
        """TextArena's own `close` releases nothing: it gives an episode's results."""

    def _owners(self) -> list[Raw]:
        return [*self._levels, self]

    def _renew(self) -> None:
        """In place, since a user may hold these objects."""
        game = self._game
        self._unplayed.restore(self._copied, [game], None)
        if self._keywords is not None:  # some games draw their puzzle when they are made
            game.__dict__ = {"env_id": game.env_id, "entry_point": game.entry_point}
            type(game).__init__(game, **self._keywords)

    def _read_view(self) -> Agent:
        player, text = self.environment.get_observation()
        agent: str = self._agents[player]
        self._views[agent] = text
        return agent

    def _finish(self, has_read: int | None = None) -> dict[Agent, Raw]:
        """Reads each player's final view and info, and returns the results."""
        state = self._game.state
        mover = state.current_player_id
        for player in range(len(self._agents)):
            if player != has_read:
                state.current_player_id = player  # TextArena shows only the view of this one
                # Some wrappers fail for a player that has not been sent a board yet.
                with contextlib.suppress(LookupError, ValueError):
                    self._read_view()
        state.current_player_id = mover
        rewards, infos = self.environment.close()
        self._infos = {
            agent: {**self._infos.get(agent, {}), **infos.get(player, {})}
            for player, agent in enumerate(self._agents)
        }
        return {f"player_{player}": reward for player, reward in (rewards or {}).items()}


adapt = TextArenaAdapter


def _levels(env: Raw) -> list[Raw]:
    """Its wrappers from the outside in, and then the game."""
    return [env, *_levels(env.env)] if isinstance(env, textarena.Wrapper) else [env]


def _check_playable(wrappers: list[Raw], game: Raw) -> None:
    if not _shows_text(map(type, wrappers)):
        raise ValueError(
            "This game shows lists of messages, and not text. Use its id without '-raw', or put "
            "one of TextArena's observation wrappers around it, such as LLMObservationWrapper."
        )
    if hasattr(getattr(game, "state", None), "logs"):
        raise ValueError(
            "This game has been reset before, and what it keeps of that would reach every episode. "
            "Pass a new one from textarena.make()."
        )


def _shows_text(wrappers: Iterable[object]) -> bool:
    classes = (each for each in wrappers if isinstance(each, type))
    return any(issubclass(each, textarena.ObservationWrapper) for each in classes)


def _uses_network(spec: Raw) -> bool:
    """A class in place of a name has been imported and registered by the user."""
    source = isinstance(spec.entry_point, str) and _source(spec.entry_point.partition(":")[0])
    return bool(source and _USES_NETWORK.search(source))


def _generators_of(levels: list[Raw]) -> frozenset[str]:
    """Code from outside TextArena may draw from any."""
    bases = {base for level in levels for base in type(level).__mro__}
    modules = {base.__module__ for base in bases} - {"textarena.core", "abc", "builtins"}
    sources = set(map(_source, modules))
    return frozenset(
        module
        for module, pattern in _DRAWS_FROM.items()
        if any(source is None or pattern.search(source) for source in sources)
    )


@functools.cache
def _source(module: str) -> str | None:
    """All code in the folder of a module, which is not imported. None if it is not TextArena's."""
    package, *path = module.split(".")
    if package != "textarena":
        return None
    files = Path(textarena.__file__).parent.joinpath(*path[:-1]).glob("*.py")
    return "\n".join(file.read_text("utf-8") for file in files)
