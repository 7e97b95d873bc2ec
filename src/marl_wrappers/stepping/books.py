"""What all books share: fates, seeds, snapshots, and the errors for a backend that breaks a rule.

The books are the record of one environment: who is in play, who has left, and what each is owed. An
agent's life lasts from the step on which it enters to the step on which it is terminated or
truncated.
"""

import abc
import copy
from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Nest, Raw
from marl_wrappers.arrays.reading import read_one
from marl_wrappers.arrays.spaces import blank, spec_of
from marl_wrappers.core.global_generators import GlobalGenerators
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import SeedStream, note_derived_seed
from marl_wrappers.core.step import FIRST
from marl_wrappers.core.types import Agent, Infos, ResetOptions, Saved
from marl_wrappers.stepping.adapter import Adapter, Backend
from marl_wrappers.stepping.global_state import ObservedState, shared_entries
from marl_wrappers.stepping.options import WrapOptions
from marl_wrappers.stepping.time_limit import Round, TimeLimitTest, Trial

# An agent's fate is what became of it on a step. It is an index into the two tables.
PLAYING, TERMINATED, TRUNCATED, ABSENT = range(4)
TERMINAL = np.array([False, True, True, True])
DISCOUNT = np.array([1, 0, 1, 0], np.float32)

AdapterType = TypeVar("AdapterType", bound=Adapter)


@runtime_checkable
class OwnSeedStream(Protocol):
    """An adapter that continues one random stream through its episodes, and can save it."""

    def get_seed_stream(self) -> Saved: ...

    def set_seed_stream(self, saved: Saved) -> None: ...


class Books(abc.ABC, Generic[AdapterType]):
    """Follows one backend through all its episodes. A subclass adds the rules of its form.

    Call `advance`, and then read the result from the attributes. These things stay true:

    - If `over` is set, `advance` ignores its action and starts an episode. So the adapter is never
      stepped after the end.
    - A reward for an agent that has not entered yet is held, and paid to it later.
    - A reward that no timestep can carry is an error. Only `keep_all_agents=False` drops it.
    - A snapshot holds the attributes that `_values` and `_containers` name. If you add one that
      the next `advance` reads, name it there.

    Attributes:
        options: The options of `wrap`.
        reset_options: What the adapter gets on every reset.
        generators: The backend's own global generators. It resets, steps and renders under them.
        env_index: The environment's number in a vector, for messages. None outside a vector.
        moves: The number of joint steps or moves in this episode.
        over: Whether the next `advance` starts an episode.
        last_move: Whether the next move truncates the episode.
        masked: Whether the backend has ever given a mask.
    """

    # With over 30 attributes in an object's dict, Python reads every one of them more slowly.
    __slots__ = (
        *("adapter", "backend", "layout", "options", "seeds", "generators", "reset_options"),
        *("env_index", "step_type", "moves", "over", "last_move", "masked"),
        *("_left", "_early_rewards", "_mask_function", "_observed", "_time_limit", "_round"),
        *("_watched", "_closed"),
    )
    _values: ClassVar[tuple[str, ...]] = (
        "reset_options",
        "step_type",
        "moves",
        "over",
        "last_move",
        "_round",
    )
    """The attributes that the next `advance` reads, and that are only ever replaced."""
    _containers: ClassVar[tuple[str, ...]] = ("_left", "_early_rewards")
    """The attributes that the next `advance` reads, and that are changed in place."""
    _getters: ClassVar[tuple[Callable[..., Any], Callable[..., Any]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._getters = attrgetter(*cls._values), attrgetter(*cls._containers)

    def __init__(
        self, adapter: AdapterType, backend: Backend, layout: Layout, options: WrapOptions
    ) -> None:
        self.adapter = adapter
        self.backend = backend
        self.layout = layout
        self.options = options
        self.seeds = SeedStream(backend.continues_random_stream, options.reseed)
        self.generators = GlobalGenerators(adapter.environment, getattr(adapter, "draws_from", ()))
        self.reset_options: ResetOptions = None
        self.env_index: int | None = None
        self.step_type = FIRST
        self.moves = 0
        self.over = True
        self.last_move = False
        self.masked = False
        self._left: set[Agent] = set()
        """The agents whose life has ended in this episode."""
        self._early_rewards: dict[Agent, float] = {}
        """What agents have earned before a timestep could carry it."""
        self._mask_function = options.mask_function()
        self._observed = ObservedState(layout) if options.with_state == "observations" else None
        must_test = options.backend_time_limit is None and not backend.tells_time_limits
        self._time_limit = TimeLimitTest(adapter, self.generators, must_test)
        self._round = Round()
        self._watched = True
        """Whether a step may need `generators` or `_time_limit`. Asking them slows a vector."""
        self._closed = False

    @property
    def seeds_later_episodes(self) -> bool:
        """Whether each episode's seed alone fixes it."""
        return self.seeds.seeds_later_episodes

    @abc.abstractmethod
    def advance(self, action: Raw) -> None:
        """Plays the action, or starts an episode if the last one is over."""

    @abc.abstractmethod
    def agents(self) -> list[Agent]:
        """The agents that are in play, or that wait for their closing timestep."""

    @abc.abstractmethod
    def in_backend(self) -> list[Agent]:
        """The agents that are still in the backend's own game."""

    @abc.abstractmethod
    def start(self, seed: int | None, reset_options: ResetOptions) -> None:
        """Resets the backend and clears the books."""

    @abc.abstractmethod
    def _raw_view(self, agent: Agent) -> object:
        """An agent's observation of the backend's latest step, or None if it had no part in it."""

    @abc.abstractmethod
    def _shown_views(self) -> dict[Agent, Raw]:
        """The backend's observations that the latest timestep shows, without any padding."""

    @abc.abstractmethod
    def _bootstraps(self) -> bool:
        """Whether a learner will use the value of the latest timestep."""

    def view(self, agent: Agent) -> Nest:
        """What any agent sees now, or None if it is absent."""
        seen = self.generators.call(self._raw_view, agent)
        if seen is None:
            return None
        reader = self.layout.group_of(agent).observation_reader
        return read_one(reader, seen, self.describe_value("observation", agent))

    def infos(self) -> Infos:
        # Backends reuse their dicts and what is in them.
        return {
            agent: detached(dict(info)) if info else {}
            for agent, info in self.adapter.infos().items()
            if type(info) is dict or isinstance(info, Mapping)  # the first test is much faster
        }

    def render(self) -> object:
        return detached(self.generators.call(self.adapter.render))

    def state(self) -> Raw:
        """The global state.

        Some backends raise once an agent has left. If no learner needs this state, it is padding.
        """
        if keys := self.options.state_keys:
            assert self.layout.state_space is not None
            views = self._shown_views()
            return shared_entries(views, keys) if views else blank(spec_of(self.layout.state_space))
        if self._observed is not None:
            state = self._observed.zeros(())
            for agent in self.layout.agents:
                if (seen := self.view(agent)) is not None:
                    self._observed.write(state, agent, seen, None)
            return state
        try:
            return self.generators.call(self.adapter.state)
        except Exception as error:
            if not self._left or self.layout.state_space is None:
                raise
            if not self._bootstraps():
                return blank(spec_of(self.layout.state_space))
            raise BackendError(
                f"The environment's state() raised {error!r} after an agent had finished, and a "
                "learner needs the state of this step. Pass with_state='observations' to build it "
                "from the observations."
            ) from error

    def get_seed_streams(self) -> Saved:
        own = self.adapter.get_seed_stream() if isinstance(self.adapter, OwnSeedStream) else None
        if own is None and self.seeds.left_to_backend:
            raise ValueError(
                "This environment was made with reseed=False and has played, so after a seed its "
                "episodes could not go on as before. Leave the seed out, or use a new environment."
            )
        return self.seeds.snapshot(), self.generators.snapshot(), own

    def set_seed_streams(self, saved: Saved) -> None:
        seeds, generators, own = saved
        self.seeds.restore(seeds)
        self.generators.restore(generators, None)
        if isinstance(self.adapter, OwnSeedStream):
            self.adapter.set_seed_stream(own)
        else:
            self.seeds.ensure_next()

    def snapshot(self) -> Saved:
        return (
            self.adapter.snapshot(),
            self.seeds.snapshot(),
            self.generators.snapshot(),
            self.copy_notes(),
        )

    def restore(self, saved: Saved, seed: int | None) -> None:
        position, seeds, generators, notes = saved
        self.seeds.restore(seeds)
        if seed is not None:
            self.seeds.seed(seed)
            seed = self.seeds.next()
        self.generators.restore(generators, seed)
        if seed is None:
            self.adapter.restore(position, None)
        else:  # an adapter may seed the global generators with it
            self.generators.call(self.adapter.restore, position, seed)
        self.restore_notes(notes)

    def copy_notes(self) -> Saved:
        """A copy of the attributes that `_values` and `_containers` name."""
        values, containers = self._getters
        return values(self), [each.copy() if each else None for each in containers(self)]

    def restore_notes(self, saved: Saved) -> None:
        values, containers = saved
        for name, value in zip(self._values, values):
            setattr(self, name, value)
        for name, container in zip(self._containers, containers):
            if container is not None:
                setattr(self, name, container.copy())
            elif current := getattr(self, name):
                current.clear()
        self._renew_watch()

    def close(self) -> None:
        """Both a vector and the single environment that it took this from may call it."""
        if not self._closed:
            self._closed = True
            self.adapter.close()

    def describe(self, what: str) -> str:
        """Adds the environment's number to the subject of a message, if it is in a vector."""
        return what if self.env_index is None else f"{what} in row {self.env_index}"

    def describe_value(self, what: str, agent: Agent) -> str:
        """The subject of a message about an agent's "observation" or "action mask"."""
        subject = self.describe(f"The {what} of agent {agent!r}")
        if what == "observation" and getattr(self.adapter, "has_inferred_spaces", False):
            return f"{subject}, whose space was taken from a first reset since none is declared,"
        return subject

    def _start_next(self) -> None:
        """Starts an episode with the next seed."""
        seed = self.seeds.next()
        reset_options = self.reset_options and copy.copy(self.reset_options)
        try:
            if self.generators.has_streams:
                self.generators.seed(seed)
                self.generators.call(self.start, seed, reset_options)
            else:
                self.start(seed, reset_options)
        except Exception as error:
            if self.seeds.derived:
                note_derived_seed(error, seed)
            raise

    def _advance_with_own_generators(self, action: object) -> None:
        self.generators.call(self.advance, action)
        if self.over:
            self.generators.end_watch()

    def _clear(self) -> None:
        self.over = False
        self.last_move = False
        self.moves = 0
        self._left.clear()
        self._early_rewards.clear()
        if self._watched or self._time_limit.resting_at:
            self._round = Round()
            self._renew_watch()

    def _renew_watch(self) -> None:
        """Decides again whether steps need the generators or the test for a time limit."""
        self._time_limit.look_again()
        self._watched = self.generators.has_streams or self._time_limit.needed

    def _trial_before(
        self, action: object, movers: Collection[Agent], in_play: int
    ) -> Trial | None:
        """Counts the round, and copies the backend if this move may reach its time limit."""
        self._round = number, moved = self._round.after(movers)
        return self._time_limit.before_step(action, self.moves, number, len(moved) >= in_play)

    def _users_mask(self, agent: Agent) -> object:
        assert self._mask_function is not None
        return detached(self._mask_function(self.adapter.environment, agent))  # it may reuse one

    def _pay_absent(self, agent: Agent, reward: float) -> None:
        """Holds the reward of an agent that is yet to come. One that has gone cannot get any."""
        if agent in self._left:
            self._lose_reward(agent, reward)
        else:
            self._early_rewards[agent] = self._early_rewards.get(agent, 0.0) + reward

    def _lose_reward(self, agent: Agent, reward: float) -> None:
        if self.options.keep_all_agents is None:
            raise lost_reward(agent, reward)


def lost_reward(agent: Agent, reward: float) -> BackendError:
    return BackendError(
        f"The environment paid {reward} to {agent!r}, which is not in play, so no timestep can "
        "carry that reward. Pass keep_all_agents=True to keep such agents until the episode ends "
        "and pay them, or keep_all_agents=False to drop such rewards."
    )


def no_final_observation(agent: Agent) -> BackendError:
    return BackendError(
        f"Agent {agent!r} was truncated without a final observation, so a learner has nothing to "
        "bootstrap from. Make the environment observe each agent on the step on which it finishes."
    )


def unflagged_exit(agent: Agent) -> str:
    return (
        f"Agent {agent!r} left the environment with neither flag set, and counts as "
        "terminated. Set its termination or its truncation on that step."
    )


def unknown_agent(agent: Agent) -> BackendError:
    return BackendError(
        f"The environment named the agent {agent!r}, which is not among its possible agents. "
        "Add it to the environment's `possible_agents`, or pass `possible_agents=`. An adapter of "
        "your own must declare spaces for it instead."
    )


def unobserved_agent(agent: Agent, may_wait: bool) -> BackendError:
    way_out = ' If it waits for its turn, use env_type="sequential".' if may_wait else ""
    return BackendError(f"Agent {agent!r} is in play, but was given no observation.{way_out}")


def over_at_once() -> BackendError:
    return BackendError(
        "The game is over before any move: no agent can act after reset. "
        "Check the game's parameters."
    )


def detached(value: Raw) -> Raw:
    """Copies arrays and the plain containers around them, and keeps any other object."""
    if type(value) is dict:
        return {key: detached(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return value.copy() if isinstance(value, np.ndarray) else value
