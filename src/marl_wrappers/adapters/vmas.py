"""VMAS's scenarios, each with random numbers apart from the user's and from other ones'."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import vmas

from marl_wrappers.adapters.refusals import refuse_options, refuse_seed
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.nests import Nest, Raw, map_leaves, select
from marl_wrappers.core.global_generators import globals_kept
from marl_wrappers.core.types import Agent, EnvType, ResetOptions
from marl_wrappers.stepping.batched.adapter import BatchedParallelAdapter, BatchedStep


def known_ids() -> list[str]:
    return sorted([*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios])


def resolve(name: str, env_type: EnvType | None) -> Callable[..., Any]:
    if name not in known_ids():
        raise ValueError(f"VMAS has no scenario {name!r}.{suggest(name, known_ids())}")
    return functools.partial(_make, name)


def _make(name: str, /, **options: Any) -> Any:
    if options.get("wrapper") is not None:
        raise ValueError(
            "VMAS's wrappers hide the simulator that is to be adapted. Leave `wrapper` out, and "
            "use an export such as to_pettingzoo."
        )
    refuse_seed(options)
    build = functools.partial(_build, name, **options)
    if "num_envs" in options:
        return build()
    return VmasAdapter(build(num_envs=1), build)  # one row tells the spaces


def _build(name: str, /, **options: Any) -> Raw:
    with _users_generators_kept(torch.device(options.get("device", "cpu"))):
        return vmas.make_env(name, **options)


def adapt(env: Raw) -> "VmasAdapter":
    return VmasAdapter(env)


def _to_numpy(nest: Nest) -> Nest:
    return map_leaves(lambda leaf: torch.as_tensor(leaf).numpy(force=True), nest)


class VmasAdapter(BatchedParallelAdapter):
    """Drives `env`, or what `build(num_envs=...)` makes once the number of rows is known."""

    environment: Raw
    holds_rows_still = False

    def __init__(self, env: Raw, build: Callable[..., Raw] | None = None) -> None:
        self._agents = [agent.name for agent in env.agents]
        if len(set(self._agents)) < len(self._agents):
            raise ValueError(f"The scenario's agents need distinct names, not {self._agents}.")
        super().__init__(
            self._by_agent(env.observation_space.spaces),
            self._by_agent(env.action_space.spaces),
            env,
        )
        self._build = build
        self.num_envs = None if build else env.num_envs

    def allocate(self, num_envs: int) -> None:
        if self._build and num_envs != self.environment.num_envs:
            self.environment = self._build(num_envs=num_envs)
        env = self.environment
        env.terminated_truncated = True
        self._generators = VmasGenerators(env.vmas_random_state, torch.device(env.device))
        self._infos: dict[Agent, Any] = {}
        self._stepped = np.zeros(num_envs, bool)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> None:
        refuse_options(options, "VMAS takes none.")
        env = self.environment
        if rows.all():
            self._generators.seed(int(seeds[0]))
            with self._generators.in_use():
                self._latest = BatchedStep(self._arrays(env.reset()))
            self._infos = {}
            return
        with self._generators.in_use():
            *others, last = np.flatnonzero(rows).tolist()
            for row in others:
                env.reset_at(row, return_observations=False)
            fresh = self._arrays(env.reset_at(last))
        # The other rows keep what they saw, since a second look may draw new noise.
        seen = select(rows, fresh, self._latest.observations)
        self._latest = self._latest._replace(observations=seen)
        self._stepped = self._stepped & ~rows

    def step(self, actions: dict[Agent, Any], rows: np.ndarray) -> None:
        # Rows that are about to be reset move too, and their actions have not been checked.
        tensors = [torch.from_numpy(select(rows, actions[agent], 0)) for agent in self._agents]
        with self._generators.in_use():
            seen, rewards, terminated, truncated, infos = self.environment.step(tensors)
        paid = np.stack([reward.reshape(-1) for reward in self._arrays(rewards).values()], 1)
        self._latest = BatchedStep(self._arrays(seen), paid, *_to_numpy((terminated, truncated)))
        self._infos = self._by_agent(infos)
        self._stepped = rows

    def report(self) -> BatchedStep:
        return self._latest

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        def of_this_episode(leaf: np.ndarray) -> Nest:
            return select(self._stepped, leaf, np.zeros_like(leaf))

        return map_leaves(of_this_episode, _to_numpy(self._infos))  # type: ignore[no-any-return]

    def _by_agent(self, given: Raw) -> dict[Agent, Any]:
        """VMAS gives sequences, or dicts if it was made with `dict_spaces`."""
        if isinstance(given, Mapping):
            return {agent: given[agent] for agent in self._agents}
        return dict(zip(self._agents, given, strict=True))

    def _arrays(self, given: object) -> dict[Agent, Nest]:
        return {agent: _to_numpy(nest) for agent, nest in self._by_agent(given).items()}


@contextlib.contextmanager
def _users_generators_kept(device: torch.device) -> Iterator[None]:
    """VMAS puts back only the CPU's generators, and not even those after an exception."""
    cpu_state, device_state = torch.get_rng_state(), _get_device_state(device)
    try:
        with globals_kept():
            yield
    finally:
        torch.set_rng_state(cpu_state)
        _set_device_state(device, device_state)


class VmasGenerators:
    """One simulator's own state of the global generators.

    Args:
        shared: The list `vmas_random_state`, in which all of VMAS's instances keep one state.
        device: That of the simulator. If it is no CPU, it has a further generator.
    """

    def __init__(self, shared: list[object], device: torch.device) -> None:
        self._shared = shared
        self._device = device
        self._own = list(shared)
        self._own_device_state = _get_device_state(device)

    def seed(self, seed: int) -> None:
        """Gives the states that VMAS's `seed` would. That one also reseeds all the user's GPUs."""
        self._own = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed).get_state(),
            random.Random(seed).getstate(),
        ]
        if self._device.type != "cpu":
            self._own_device_state = torch.Generator(self._device).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        theirs = list(self._shared)
        with _users_generators_kept(self._device):
            try:
                self._shared[:] = self._own
                _set_device_state(self._device, self._own_device_state)
                yield
                self._own = list(self._shared)
                self._own_device_state = _get_device_state(self._device)
            finally:
                self._shared[:] = theirs


def _get_device_state(device: torch.device) -> torch.Tensor | None:
    return None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def _set_device_state(device: torch.device, state: torch.Tensor | None) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).set_rng_state(state, device)
