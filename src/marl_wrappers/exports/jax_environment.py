"""The environment that `to_jax` returns: a JAX game and its books as pure functions."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.jax_games import JaxGame, ParallelGame, SequentialGame, blank_action
from marl_wrappers.adapters.jax_rows import JaxRows
from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.nests import Nest, Raw, Shape, leaves, map_leaves
from marl_wrappers.arrays.reading import read_one
from marl_wrappers.arrays.spaces import KnownSpace, Space, bounds, space_parts
from marl_wrappers.core.array_env import beneath
from marl_wrappers.core.environment import (
    DISCOUNT_SPEC,
    REWARD_SPEC,
    Environment,
    olt_spec,
    specs_of_blocks,
    stack_of,
)
from marl_wrappers.core.layout import Group
from marl_wrappers.core.types import OLT, Agent, EnvType, Infos, TimeStep
from marl_wrappers.stepping.batched.books import ArrayBooks, Orders, Outcome, Rules, outcome_of
from marl_wrappers.stepping.batched.one_row import OneRow
from marl_wrappers.stepping.batched.parallel_books import ParallelRules
from marl_wrappers.stepping.batched.sequential_books import SequentialRules
from marl_wrappers.stepping.building import books_of

GameType = TypeVar("GameType", bound=JaxGame)
RulesType = TypeVar("RulesType", bound=Rules)


class State(NamedTuple):
    """All that the next step depends on. Its fields are not public."""

    key: jax.Array
    draws: jax.Array
    """The latest reset or move had the key `fold_in(key, draws)`."""
    frame: Nest
    books: ArrayBooks
    legal_actions: Nest
    """The masks of the latest timestep, against which the next action is checked."""
    agent: jax.Array | None


class JaxEnvironment:
    """One environment as pure functions of pytrees. You get one from `to_jax`.

    Attributes:
        env_type: Whether the agents act together or in turns.
        possible_agents: Every agent that can ever be in play.
        groups: The agents of each group.
        observation_spaces: Each agent's Gymnasium observation space.
        action_spaces: Each agent's Gymnasium action space.
        environment: The backend's own object.
    """

    def __init__(self, env: Environment) -> None:
        self._single = env
        self._layout = stack_of(env).layout
        self._form = _form_of(env)
        self._reset = jax.jit(self._form.reset)
        self._step = jax.jit(self._form.step)
        self.env_type: EnvType = env.env_type
        self.possible_agents: list[Agent] = env.possible_agents
        self.groups: dict[str, list[Agent]] = env.groups
        self.observation_spaces: dict[Agent, KnownSpace] = env.observation_spaces
        self.action_spaces: dict[Agent, KnownSpace] = env.action_spaces
        self.environment: Any = self._form.game.environment

    def reset(self, key: jax.Array) -> tuple[State, TimeStep]:
        """Starts an episode. The key fixes it and all later ones."""
        if isinstance(key, int):
            raise TypeError(f"reset takes a key, not a seed. Pass jax.random.key({key}).")
        return self._reset(key)  # type: ignore[no-any-return]

    def step(self, state: State, action: Any) -> tuple[State, TimeStep]:
        """Plays the action. After LAST, it ignores the action and starts an episode.

        An illegal action moves nothing, and gives a MID timestep whose rewards are NaN.

        Raises:
            IllegalActionError: The action has the wrong structure or shape.
        """
        if not isinstance(state, State):
            raise TypeError(
                f"step takes the state first, not a {type(state).__name__}. Unpack each result, "
                "as in: state, timestep = env.reset(key)"
            )
        return self._step(state, action)  # type: ignore[no-any-return]

    def current_agent(self, state: State) -> jax.Array:
        """Whose timestep the latest is, as an index into `possible_agents`."""
        if state.agent is None:
            raise AttributeError(
                "A parallel environment has no current_agent. Those who are not `terminal` act."
            )
        return state.agent

    def extras(self, state: State) -> dict[str, Any]:
        """The global state, as `{"state": ...}`. It is empty without `with_state`."""
        if self._layout.state_space is None:
            return {}
        return {"state": _for_each_row(self._form.global_state, state)}

    def infos(self, state: State) -> Infos:
        """The backend's latest `info` dicts, by agent."""
        return self._form.infos(state)

    def observation_spec(self) -> Any:
        """An `OLT` of dm_env specs. If agents act together, there is one for each group."""
        return specs_of_blocks(self._layout, olt_spec)

    def action_spec(self) -> Any:
        """The specs of the actions, arranged like those of `observation_spec`."""
        return specs_of_blocks(self._layout, lambda group: group.action_spec)

    def reward_spec(self) -> Any:
        """The specs of the rewards, arranged like those of `observation_spec`."""
        return specs_of_blocks(self._layout, lambda _: REWARD_SPEC)

    def discount_spec(self) -> Any:
        """The specs of the discounts, arranged like those of `observation_spec`."""
        return specs_of_blocks(self._layout, lambda _: DISCOUNT_SPEC)

    def extra_spec(self) -> dict[str, Any]:
        """The specs of `extras`."""
        return self._single.extra_spec()

    def __repr__(self) -> str:
        return f"to_jax({self._single!r})"


def _for_each_row(function: Callable[[State], Nest], state: State) -> Nest:
    """Also takes the states of a `vmap` or a `scan`, which have leading axes."""
    for _ in state.draws.shape:
        function = jax.vmap(function)
    return function(state)


def _form_of(env: Environment) -> "_Form[Any, Any]":
    *layers, stepper = beneath(stack_of(env))
    adapter = getattr(stepper, "adapter", None)
    if not isinstance(adapter, JaxRows):
        raise ValueError(
            f"to_jax cannot compile {env}, since its steps are not JAX functions. It takes "
            "JaxMARL, Pgx and Jumanji. For this one use make_vector(), and compile only the "
            "policy: one with fixed_shape = True compiles once."
        )
    if env.num_envs:
        raise ValueError(f"to_jax gives one environment, not {env}. Pass its id, and use jax.vmap.")
    if type(env) is not Environment or [type(layer) for layer in layers] != [OneRow]:
        raise ValueError(
            f"to_jax cannot compile {env}, since this library's wrappers and the layers of its "
            "options run in NumPy. Leave them out, and change the timesteps in your own JAX code."
        )
    layout = stack_of(env).layout
    options = books_of(stack_of(env)).options
    if layout.sequential:
        return _InTurns(adapter.game, SequentialRules(layout, options, jnp))
    return _Together(adapter.game, ParallelRules(layout, options, jnp))


class _Form(abc.ABC, Generic[GameType, RulesType]):
    """Steps one game as its rules order, as `BatchedStepper` does for many."""

    def __init__(self, game: GameType, rules: RulesType) -> None:
        self.game = game
        self.rules = rules
        self.layout = rules.layout

    def reset(self, key: jax.Array) -> tuple[State, TimeStep]:
        key = jax.random.key_data(key)  # backends keep keys in their states in this form
        draws = jnp.uint32(0)
        frame = self.game.first_frame(jax.random.fold_in(key, draws))
        books = self.rules.new_books()
        state = State(key, draws, frame, books, None, None)
        return self._recorded(state, self.rules.orders(books, jnp.bool(True)))

    def step(self, state: State, action: Raw) -> tuple[State, TimeStep]:
        actions, legal = self._checked(state, action)
        orders = self.rules.orders(state.books, asked=legal)
        draws = state.draws + (orders.moving | orders.starting)
        key = jax.random.fold_in(state.key, draws)
        frame = self.game.moved(key, state.frame, actions, orders.moving)
        frame = self.game.started(key, frame, orders.starting)
        state, timestep = self._recorded(state._replace(draws=draws, frame=frame), orders)
        reward = jax.tree.map(lambda paid: jnp.where(legal, paid, jnp.nan), timestep.reward)
        return state, timestep._replace(reward=reward)

    def global_state(self, state: State) -> Nest:
        if self.rules.options.with_state != "observations":
            return self.game.state(state.frame)
        parts = [
            jnp.where(state.books.in_state[number], leaf.ravel().astype(np.float32), 0)
            for number, seen in enumerate(self._all_observations(state.frame))
            for leaf in leaves(seen)
        ]
        return jnp.concatenate(parts)

    def infos(self, state: State) -> Infos:
        return {}

    def _recorded(self, state: State, orders: Orders) -> tuple[State, TimeStep]:
        books = self.rules.opened(state.books, orders)
        outcome = outcome_of(jnp, self.game.report(state.frame), books.playing, orders)
        return self._advanced(state._replace(books=books), outcome, orders)

    @abc.abstractmethod
    def _checked(self, state: State, action: Raw) -> tuple[Nest, jax.Array]:
        """The actions for the game, and whether all that count are legal."""

    @abc.abstractmethod
    def _advanced(self, state: State, outcome: Outcome, orders: Orders) -> tuple[State, TimeStep]:
        """Advances the books, and builds the timestep."""

    @abc.abstractmethod
    def _all_observations(self, frame: Nest) -> list[Nest]:
        """What each agent sees."""

    def _read(self, owner: str, group: Group, given: Raw, legal: Nest, shape: Shape) -> Nest:
        """Actions with a leading `shape`, and a flag for each. An illegal one becomes blank."""
        blank = blank_action(group.action_space)
        if given is None:
            nothing = map_leaves(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape), blank)
            return nothing, jnp.zeros(shape, bool)
        expected = map_leaves(lambda leaf: shape + leaf.shape, blank)
        try:
            actions = map_leaves(lambda _, part: jnp.asarray(part), blank, given)
            fits = map_leaves(jnp.shape, actions) == expected
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise IllegalActionError(
                f"The actions of {owner} must have the shape {expected}, and be from "
                f"{group.action_space}, but were {given!r:.200}. For many rows, use jax.vmap."
            )
        if not self.layout.check_masks:
            legal = group.mask_reader.filled(shape, True)
        flags = map_leaves(_allowed, space_parts(group.action_space), actions, legal)
        allowed = functools.reduce(jnp.logical_and, leaves(flags))
        actions = map_leaves(lambda leaf, like: leaf.astype(like.dtype), actions, blank)
        return self.rules.padded(~allowed, actions, blank), allowed


def _allowed(space: Space, action: jax.Array, mask: Nest) -> jax.Array:
    """What `ActionChecker` would let pass, for the plain spaces that JAX games have."""

    def among(choice: jax.Array, legal: jax.Array) -> jax.Array:
        # No place equals a number that is out of range, fractional or NaN.
        return (legal & (np.arange(legal.shape[-1]) == choice[..., None])).any(-1)

    if isinstance(space, spaces.Discrete):
        return among(action, mask)
    low, high = bounds(space)
    if isinstance(space, spaces.MultiDiscrete):
        choices = action.reshape(*action.shape[: -low.ndim], -1)
        return jnp.stack([among(choices[..., n], legal) for n, legal in enumerate(mask)]).all(0)
    if low.dtype.kind == "f":
        fine = ~jnp.isnan(action)
    else:
        fine = (low <= action) & (action <= high) & (action == jnp.round(action))
    return fine.all(tuple(range(-low.ndim, 0)))


def _mask_of(agent: Agent, group: Group, given: Nest) -> Nest:
    """None allows every action. Zeros of the same shapes go through a vector's check of masks."""
    if given is None:
        return group.mask_reader.one(None)
    like = map_leaves(lambda leaf: np.zeros(leaf.shape, bool), given)
    read = read_one(group.mask_reader, like, f"The shape of the action mask of agent {agent!r}")
    return map_leaves(lambda leaf, fitted: leaf.reshape(fitted.shape), given, read)


class _Together(_Form[ParallelGame, ParallelRules]):
    """Actions and timesteps are dicts by group."""

    def infos(self, state: State) -> Infos:
        return self.game.infos(state.frame.infos, state.draws.ndim)

    def _checked(self, state: State, action: Raw) -> tuple[Nest, jax.Array]:
        groups = self.layout.groups
        action = {} if action is None else action
        if not isinstance(action, Mapping) or action.keys() - groups.keys():
            raise IllegalActionError(
                f"A parallel step takes a dict of actions by group ({list(groups)}), each of shape "
                f"[agents, ...], not {action!r:.200}."
            )
        acting = self.rules.present(state.books)
        by_group, legal = {}, jnp.bool(True)
        for name, group in groups.items():
            by_group[name], allowed = self._read(
                f"group {name!r}",
                group,
                action.get(name),
                state.legal_actions[name],
                self.layout.members_shape(name),
            )
            legal &= (allowed | ~self.rules.members(name, acting)).all()
        return self.rules.joint_actions(state.books, by_group), legal

    def _advanced(self, state: State, outcome: Outcome, orders: Orders) -> tuple[State, TimeStep]:
        rules = self.rules
        books, by_group = rules.advance(state.books, outcome, orders)
        observations, masks = self.game.views(state.frame)
        seen = {}
        for name, group in self.layout.groups.items():
            own = [(observations[a], _mask_of(a, group, masks.get(a))) for a in group.agents]
            seen[name] = rules.seen(name, by_group[name], *rules.stacked(own))
        timestep = TimeStep(
            step_type=rules.step_type(books, orders),
            reward={name: lives.reward for name, lives in by_group.items()},
            discount={name: lives.live.astype(np.float32) for name, lives in by_group.items()},
            observation=seen,
        )
        legal = {name: each.legal_actions for name, each in seen.items()}
        return state._replace(books=books, legal_actions=legal), timestep

    def _all_observations(self, frame: Nest) -> list[Nest]:
        observations, _ = self.game.views(frame)
        return [observations[agent] for agent in self.layout.agents]


class _InTurns(_Form[SequentialGame, SequentialRules]):
    """All agents finish together, so each closing turn sees the final frame."""

    def _checked(self, state: State, action: Raw) -> tuple[Nest, jax.Array]:
        played, allowed = self._read("a turn", self.rules.group, action, state.legal_actions, ())
        return played, allowed | ~self.rules.orders(state.books, jnp.bool(True)).moving

    def _advanced(self, state: State, outcome: Outcome, orders: Orders) -> tuple[State, TimeStep]:
        rules = self.rules
        books, visit = rules.advance(state.books, outcome, orders, self.game.mover(state.frame))
        observation, legal = self.game.view(state.frame, visit.agent)
        legal = rules.final_masks(rules.group, legal, visit.terminal, visit.live)
        timestep = TimeStep(
            step_type=rules.step_type(books, orders),
            reward=visit.reward,
            discount=visit.live.astype(np.float32),
            observation=OLT(observation, legal, visit.terminal),
        )
        return state._replace(books=books, legal_actions=legal, agent=visit.agent), timestep

    def _all_observations(self, frame: Nest) -> list[Nest]:
        numbers = range(len(self.layout.agents))
        return [self.game.view(frame, jnp.int32(number))[0] for number in numbers]
