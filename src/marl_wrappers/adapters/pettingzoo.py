"""PettingZoo's parallel and AEC environments, and its ids, such as `classic/tictactoe-v3`."""

import abc
import contextlib
import copy
import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pettingzoo

from marl_wrappers.adapters.base import PythonAdapter, Resetter
from marl_wrappers.adapters.conventions import (
    EVERYONE,
    checked_agents,
    find_state_space,
    flags_for_all,
    marks_time_limit,
    truncate_marked,
)
from marl_wrappers.adapters.masks import NO_MASKS, MaskSplitter
from marl_wrappers.adapters.undeclared import declares_observations, spaces_from_reset
from marl_wrappers.arrays.errors import BackendError, install_extra, require_extra, suggest
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.reading import reward_amount
from marl_wrappers.arrays.spaces import Space
from marl_wrappers.core.types import Agent, EnvType, ResetOptions
from marl_wrappers.stepping.adapter import (
    Adapter,
    Exit,
    JointStep,
    ParallelAdapter,
    SequentialAdapter,
    Turn,
)

_HAS_REGISTRY = hasattr(pettingzoo, "aec_registry")  # since PettingZoo 1.27
_PACKAGES = {
    "atari": "pettingzoo.atari",
    "butterfly": "pettingzoo.butterfly",
    "classic": "pettingzoo.classic",
    "mpe": "mpe2",
    "sisl": "pettingzoo.sisl",
}
_NUMBERS = (int, float, np.number)


def adapt(env: Any, possible_agents: Sequence[Agent] | None = None) -> Adapter:
    parallel = isinstance(env, pettingzoo.ParallelEnv) or not callable(getattr(env, "last", None))
    return (PettingZooParallelAdapter if parallel else PettingZooAECAdapter)(env, possible_agents)


class _PettingZooAdapter(PythonAdapter):
    def __init__(self, env: Any, possible_agents: Sequence[Agent] | None = None) -> None:
        agents = (
            getattr(env, "possible_agents", None) if possible_agents is None else possible_agents
        )
        if agents is None:
            raise ValueError(
                f"{env} has no `possible_agents`, and specs need them. "
                "Pass possible_agents=[...] with every agent that can appear."
            )
        agents = checked_agents(agents)
        self._env = env
        self._reset = Resetter(env)
        if agents and not declares_observations(env, agents[0]):
            self.has_inferred_spaces = True
            self.spaces_with_masks = spaces_from_reset(self._first_observations(), agents)
        else:
            self.spaces_with_masks = _spaces(env.observation_space, agents)
        action_spaces = _spaces(env.action_space, agents)
        self.masks = MaskSplitter(self.spaces_with_masks, action_spaces)
        self._masks_inside = bool(self.masks.kept_entries)
        super().__init__(self.masks.spaces, action_spaces, env)

    @abc.abstractmethod
    def _first_observations(self) -> Raw:
        """Resets the environment, and gives what the agents observe, with any masks."""

    def state_space(self) -> Space | None:
        return find_state_space(self._env, self._reset)

    def state(self) -> Any:
        return self._env.state()


def _spaces(space_of: object, agents: Sequence[Agent]) -> dict[Agent, Space]:
    if not callable(space_of):
        raise ValueError(
            "observation_space and action_space must be methods that take an agent, but one of "
            f"them is {space_of!r:.100}."
        )
    found = {}
    for agent in agents:
        try:
            found[agent] = space_of(agent)
        except (LookupError, AttributeError) as error:
            raise ValueError(
                f"The environment gives no space for agent {agent!r} ({error!r}). Its "
                "observation_space(agent) and action_space(agent) must cover every possible agent."
            ) from error
    return found


class PettingZooParallelAdapter(_PettingZooAdapter, ParallelAdapter):
    _infos: Mapping[Agent, Any] = {}

    def reset(self, seed: int | None, options: ResetOptions) -> JointStep:
        observations, self._infos = self._start(seed, options)
        self._masks_inside |= any(isinstance(each, dict) for each in observations.values())
        observations, masks = self.masks.split_all(observations, self._infos)
        return JointStep(observations, legal_actions=masks, agents=self._env.agents)

    def _start(self, seed: int | None, options: ResetOptions) -> tuple[Raw, Raw]:
        result = self._reset(seed, options)
        if not isinstance(result, tuple) or len(result) != 2:
            raise BackendError(f"reset() must return (observations, infos), not {result!r:.200}.")
        return result

    def _first_observations(self) -> Raw:
        return self._start(None, None)[0]

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        env = self._env
        result = env.step(actions)
        try:
            observations, rewards, terminations, truncations, infos = result
        except (ValueError, TypeError):
            raise BackendError(
                "step() must return (observations, rewards, terminations, truncations, infos), "
                f"not {result!r:.200}."
            ) from None
        self._infos = infos
        agents = env.agents
        if terminations.get(EVERYONE) or truncations.get(EVERYONE):
            terminations, truncations = flags_for_all(
                {*actions, *agents}, terminations, truncations
            )
            agents = ()
        masks = NO_MASKS
        if self._masks_inside or (infos and any(infos.values())):
            observations, masks = self.masks.split_all(observations, infos)
            terminations, truncations = truncate_marked(terminations, truncations, infos)
        # A plain tuple, since building a named one takes a tenth of a cheap step.
        return observations, rewards, terminations, truncations, masks, agents  # type: ignore[return-value]

    def infos(self) -> Mapping[Agent, Any]:
        return self._infos or {}


class PettingZooAECAdapter(_PettingZooAdapter, SequentialAdapter):
    """Reports the reward of `last()` at each agent's turn, and takes the dead steps itself."""

    def __init__(self, env: Any, possible_agents: Sequence[Agent] | None = None) -> None:
        super().__init__(env, possible_agents)
        self._agents: list[Agent] = []
        self._final_infos: dict[Agent, Any] = {}
        # Per-step rewards since each agent's turn. `last()` cannot tell them out of turn: some
        # environments keep there what the agent has already been paid.
        self._unpaid: dict[Agent, Any] = {}
        self._paid_before_entry: dict[Agent, Any] = {}

    def reset(self, seed: int | None, options: ResetOptions) -> Turn:
        self._reset(seed, options)
        self._agents = []
        self._final_infos = {}
        self._unpaid = {}
        self._paid_before_entry = {}
        return self._next_turn()

    def step(self, action: object) -> Turn:
        self._env.step(action)
        return self._next_turn()

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        return self.masks.split(agent, self._env.observe(agent), self._env.infos.get(agent))

    def _first_observations(self) -> Raw:
        self._reset(None, None)
        return {agent: self._env.observe(agent) for agent in self._env.agents}

    def unreported_rewards(self) -> Mapping[Agent, Any]:
        """What waiting agents have earned, which their next turns will report."""
        return self._unpaid

    def interrupt(self) -> Turn:
        ended = [agent for agent in self._agents if self._env.terminations.get(agent)]
        exits = [self._exit(agent, self._unpaid.pop(agent, 0), False) for agent in ended]
        return Turn(None, self._unpaid, truncated=True, exits=exits)

    def infos(self) -> Mapping[Agent, Any]:
        return {**self._final_infos, **(self._env.infos if self._agents else {})}

    def _next_turn(self) -> Turn:
        env = self._env
        unpaid = self._unpaid
        exits: dict[Agent, Exit] = {}
        rewards = {}
        mover = None
        flags_truncation = False
        while env.agents:
            for agent, given in env.rewards.items():
                reward = given if isinstance(given, _NUMBERS) else reward_amount(agent, given)
                if reward:
                    unpaid[agent] = unpaid.get(agent, 0) + reward
                    if agent not in env.agents and agent not in self._final_infos:
                        self._paid_before_entry[agent] = unpaid[agent]
            agent = env.agent_selection
            if agent in exits and env.terminations.get(agent) == env.truncations.get(agent) == 0:
                raise BackendError(
                    f"Agent {agent!r} had finished and is in play again, as under MultiEpisodeEnv. "
                    "Leave resets to this library: a step after LAST starts the next episode."
                )
            if agent in exits or agent not in env.terminations:
                raise BackendError(
                    f"The environment selected {agent!r}, which is not in play. After an agent "
                    "has finished, step(None) must remove it: call self._was_dead_step(action)."
                )
            _, reward, terminated, truncated, info = env.last(observe=False)
            earned = unpaid.pop(agent, 0)
            early = self._paid_before_entry.pop(agent, 0)
            if early and abs(reward + early - earned) < abs(reward - earned):
                reward = reward + early  # which last() has forgotten
            if not (terminated or truncated):
                if env.terminations.get(EVERYONE) or env.truncations.get(EVERYONE):
                    unpaid[agent] = reward
                    return self._end_for_all(exits, flags_truncation)
                mover = agent
                rewards[agent] = reward
                break
            flags_truncation |= bool(truncated)
            out_of_time = not terminated or (not truncated and marks_time_limit(info))
            exits[agent] = self._exit(agent, reward, truncated=out_of_time)
            self._final_infos[agent] = copy.copy(info)
            env.step(None)
        entries: list[Agent] = []
        if exits or self._agents != env.agents:
            before = set(self._agents)
            now = set(env.agents)
            entries = [agent for agent in env.agents if agent not in before]
            for agent in self._agents:
                if agent not in now and agent not in exits:
                    exits[agent] = self._vanished(agent)
            self._agents = list(env.agents)
        if self._final_infos:
            gone = unpaid.keys() - self._agents
            if env.agents:  # others may yet enter
                gone -= self._paid_before_entry.keys()
            rewards.update({agent: unpaid.pop(agent) for agent in gone})
        # An exit with both flags is a termination, yet it shows that the game flags its time limit.
        truncated = mover is None and (flags_truncation or any(env.truncations.values()))
        return Turn(mover, rewards, truncated, list(exits.values()), entries)

    def _end_for_all(self, exits: dict[Agent, Exit], flags_truncation: bool) -> Turn:
        """The environment has ended by `"__all__"`, and gives no dead steps."""
        env = self._env
        remaining = [
            agent for agent in dict.fromkeys([*self._agents, *env.agents]) if agent not in exits
        ]
        flags = flags_for_all(remaining, env.terminations, env.truncations)
        terminations, _ = truncate_marked(*flags, env.infos)
        for agent in remaining:
            reward = self._unpaid.pop(agent, 0)
            exits[agent] = self._exit(agent, reward, truncated=not terminations.get(agent))
        truncated = flags_truncation or any(env.truncations.values())
        return Turn(None, self._unpaid, truncated, list(exits.values()), entries=[])

    def _exit(self, agent: Agent, reward: object, truncated: bool) -> Exit:
        observation, mask = copy.deepcopy(self.observe(agent))
        return Exit(agent, observation, reward, truncated, mask)

    def _vanished(self, agent: Agent) -> Exit:
        """The exit of an agent that was removed without its closing turn."""
        env = self._env
        final = 0 if env.agents else reward_amount(agent, env.rewards.get(agent, 0))
        reward = self._unpaid.pop(agent, 0) + final
        flags = flags_for_all([agent], env.terminations, env.truncations)
        terminations, truncations = truncate_marked(*flags, env.infos)
        truncated = bool(truncations.get(agent) and not terminations.get(agent))
        try:
            return self._exit(agent, reward, truncated)
        except (LookupError, ValueError):
            return Exit(agent, None, reward, truncated)


def known_ids() -> list[str]:
    if not _HAS_REGISTRY:
        return sorted(_modules())
    with contextlib.suppress(ImportError):
        importlib.import_module("mpe2")
    return sorted({*pettingzoo.aec_registry, *pettingzoo.parallel_registry})


def resolve(name: str, env_type: EnvType | None) -> Callable[..., Raw]:
    """A function that makes the environment, and that works in another process too."""
    if name.startswith("mpe/"):
        require_extra("mpe2", "games")
    found = _from_registry(name) if _HAS_REGISTRY else _from_module(name)
    if not found:
        ids = known_ids()
        same_name = [each for each in ids if each.rpartition("/")[2].startswith(name)]
        hint = f" Did you mean {same_name[0]!r}?" if same_name else suggest(name, ids)
        if not _HAS_REGISTRY:
            hint += " Ids that other packages register need pettingzoo 1.27 or newer."
        raise ValueError(f"PettingZoo has no environment {name!r}.{hint}")
    if env_type is EnvType.PARALLEL and env_type not in found:
        raise ValueError(
            f"{name!r} has no parallel form. Use env_type='sequential', or leave it out."
        )
    build = found[env_type] if env_type in found else next(iter(found.values()))
    return functools.partial(_with_real_frames, build)


def _with_real_frames(build: Callable[..., Raw], /, **options: object) -> Raw:
    """Some games that observe their screen draw on it only if they have a `render_mode`."""
    env = build(**options)
    if "render_mode" in options or getattr(env, "render_mode", "unknown") is not None:
        return env
    can_draw = "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
    agents = getattr(env, "possible_agents", ())
    declared = (env.observation_space(a) for a in agents if declares_observations(env, a))
    if not (can_draw and any(map(_holds_image, declared))):
        return env
    # The first is dropped unused. Closing it would quit pygame for every game in this process.
    return build(**options, render_mode="rgb_array")


def _holds_image(space: Raw) -> bool:
    if (parts := getattr(space, "spaces", None)) is not None:
        return any(map(_holds_image, parts.values() if isinstance(parts, Mapping) else parts))
    is_grid = space.dtype == np.uint8 and len(space.shape or ()) in (2, 3)
    return bool(is_grid and np.max(getattr(space, "high", 0)) == 255)


def _from_registry(name: str) -> dict[EnvType, Callable[..., Raw]]:
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    found: dict[EnvType, Callable[..., Raw]] = {}
    for form, registry in ((EnvType.PARALLEL, "parallel"), (EnvType.SEQUENTIAL, "aec")):
        with contextlib.suppress(PettingZooRegistryError):
            found[form] = functools.partial(_make, registry, pettingzoo.spec(registry, name))
    return found


def _make(registry: str, spec: Any, /, **options: object) -> Raw:
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(registry, spec, **options)
    except FailedToImport as error:
        raise _missing(spec.id, error.__cause__) from error


def _missing(name: str, cause: BaseException | None) -> ImportError:
    family = name.partition("/")[0]
    if family == "classic":
        return ImportError(f"{name} needs more packages ({cause}). {install_extra('games')}")
    has_extra = _PACKAGES.get(family, "").startswith("pettingzoo.")
    command = f" with: pip install 'pettingzoo[{family}]'" if has_extra else "."
    return ImportError(f"{name} needs more packages ({cause}). Install them{command}")


def _modules() -> dict[str, str]:
    """Without a registry, each id is a module, such as `pettingzoo.classic.tictactoe_v3`."""
    found = {}
    for family, package in _PACKAGES.items():
        spec = importlib.util.find_spec(package)
        for module in pkgutil.iter_modules(spec.submodule_search_locations if spec else []):
            if match := re.fullmatch(r"(\w+)_(v\d+)", module.name):
                found[f"{family}/{match[1]}-{match[2]}"] = f"{package}.{module.name}"
    return found


def _from_module(name: str) -> dict[EnvType, Callable[..., Raw]]:
    modules = _modules()
    name = re.sub(r"_(v\d+)$", r"-\1", name)
    matches = [each for each in modules if name in (each, each.rpartition("-")[0])]
    if not matches:
        return {}
    try:
        module = importlib.import_module(modules[matches[0]])
    except ImportError as error:
        raise _missing(matches[0], error) from error
    return {
        form: functools.partial(_call, module.__name__, function)
        for form, function in ((EnvType.PARALLEL, "parallel_env"), (EnvType.SEQUENTIAL, "env"))
        if function in vars(module)
    }


def _call(module: str, function: str, /, **options: object) -> Raw:
    return getattr(importlib.import_module(module), function)(**options)
