"""The environment as users get it, with its wrappers and options."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dm_env import StepType, TimeStep, specs

from marl_wrappers.adapters.inspection import call_if_present
from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import leaves, take
from marl_wrappers.arrays.spaces import holds_text
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.loggers import InMemoryLogger
from marl_wrappers.loops.loop import make_loop
from marl_wrappers.loops.random import RandomExecutor
from marl_wrappers.stepping.building import books_of
from marl_wrappers.stepping.sequential import SequentialBooks
from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.probes import adapter_probe
from marl_wrappers.testing.steps import JointAction, Place
from marl_wrappers.testing.subject import Subject
from marl_wrappers.wrappers.context import AppendAgentId, FrameStack
from marl_wrappers.wrappers.episodes import TimeLimit, ValidateSpecs
from marl_wrappers.wrappers.observations import FlattenObservation
from marl_wrappers.wrappers.rewards import ClipReward
from marl_wrappers.wrappers.standardize import StandardizeObservation, StandardizeReward

_WRAPPED_MOVES = 10
_MEND_RESET = (
    "Follow the traceback. reset() must return what its interface prescribes, and set up each "
    "agent anew, with its flags and rewards, also on an instance that has been used."
)
_SEE_ABOVE = "Fix the failures of the raw backend first. If there are none, look at the wrappers."


class _RandomPlay(RandomExecutor):
    """Seeds an environment, plays at random, and keeps the subject's place up to date."""

    def __init__(self, subject: Subject, env: Environment) -> None:
        super().__init__(env, int(subject.rng().integers(2**31)))
        self._subject = subject
        self._place = subject.place = Place(subject.seed, [])
        env.seed(subject.seed)

    def select_actions(self, observations: Mapping[Agent, OLT]) -> JointAction:
        actions = dict(super().select_actions(observations))
        self._place = self._subject.place = self._place.after(copy.deepcopy(actions))
        return actions


def _by_agent(env: Environment, value: Any) -> dict[Agent, Any]:
    return {env.current_agent: value} if env.env_type == "sequential" else value


def _timesteps(
    subject: Subject, env: Environment, moves: int
) -> Iterator[tuple[JointAction, TimeStep]]:
    """Each timestep and the actions before it. `step` starts the later episodes."""
    player = _RandomPlay(subject, env)
    timestep = env.reset()
    yield {}, timestep
    while True:
        seen = _by_agent(env, timestep.observation)
        acting = {agent: olt for agent, olt in seen.items() if not olt.terminal}
        if acting and moves == 0:
            return
        moves -= bool(acting)
        actions = player.select_actions(acting) if acting else {}
        timestep = env.step(
            actions.get(env.current_agent) if env.env_type == "sequential" else actions
        )
        yield actions, timestep


def _expect(step_type: StepType, timestep: TimeStep, when: str) -> None:
    if timestep.step_type != step_type:
        raise Fault(f"{step_type.name} {when}", StepType(timestep.step_type).name)


@check("Make `mw.make` work on it: the message says what is missing.")
def loads(subject: Subject) -> None:
    if subject.load_failure:
        raise subject.load_failure


@check(
    "Follow the traceback. If the last action is illegal there, mask it: "
    "make(..., legal_actions_fn=...) gives masks without a change to the game."
)
def plays_without_error(subject: Subject) -> None:
    if crash := subject.recording.crash:
        at_reset = crash.place is not None and crash.place.number == 0
        raise dataclasses.replace(crash, fix=_MEND_RESET) if at_reset else crash
    if all(len(episode) == 1 for episode in subject.episodes):
        raise Skip("no action could be taken")


@check("Put at least one of the possible agents in play in reset().")
def lists_agents(subject: Subject) -> None:
    for start, *_ in subject.episodes:
        if not start.movers:
            raise Fault("an agent that can act after reset", "none", place=start.place)


@check("Give each agent an observation space and an action space that never change.")
def specs_exist(subject: Subject) -> None:
    env = subject.make()
    for name in ("observation_spec", "action_spec", "reward_spec", "discount_spec"):
        by_agent = getattr(env, name)()
        for agent in env.possible_agents:
            if not all(isinstance(leaf, specs.Array) for leaf in leaves(by_agent.get(agent))):
                raise Fault(f"specs from {name}()", repr(by_agent.get(agent)), agent)
    other = subject.make()
    if difference := stack_of(env).layout.difference(stack_of(other).layout):
        raise Fault("the same agents and specs on every instance", f"that {difference}")


@check(_SEE_ABOVE)
def reset_gives_first(subject: Subject) -> None:
    env = subject.make()
    _, timestep = next(_timesteps(subject, env, 0))
    _expect(StepType.FIRST, timestep, "from reset()")
    for agent, seen in _by_agent(env, timestep.observation).items():
        if not isinstance(seen, OLT):
            raise Fault("an OLT", type(seen).__name__, agent)


class _Spy:
    """Stands between the books and what they step, and keeps a copy of each action."""

    def __init__(self, books: Any) -> None:
        self.actions: list[Any] = []
        name = "game" if isinstance(books, SequentialBooks) else "adapter"
        self._real = getattr(books, name)
        setattr(books, name, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def step(self, action: object, *rows: np.ndarray) -> Any:
        self.actions.append(copy.deepcopy(take(action, 0) if rows else action))
        return self._real.step(action, *rows)


@check("Pass on each acting agent's action, once and in the backend's own action space.")
def actions_reach_backend(subject: Subject) -> None:
    env = subject.make()
    books = books_of(stack_of(env))
    spy = _Spy(books)
    in_backend: list[Agent] = []
    for actions, _ in _timesteps(subject, env, subject.short_run):
        received = [
            dict.fromkeys(actions, each) if env.env_type == "sequential" else each
            for each in spy.actions
        ]
        expected = [agent for agent in actions if agent in in_backend]
        if len(received) != bool(actions) or any(agent not in received[0] for agent in expected):
            raise Fault(f"one step of the backend, with actions of {expected}", str(received))
        for agent in expected:
            action, arrived = actions[agent], received[0][agent]
            if stack_of(env).translates_actions:
                space = books.layout.group_of(agent).action_space
                if not space.contains(arrived):
                    raise Fault(f"the backend to get an action in {space}", repr(arrived), agent)
            elif not all(map(np.array_equal, leaves(action), leaves(arrived))):
                raise Fault(f"the backend to get {action!r}", repr(arrived), agent)
        spy.actions.clear()
        in_backend = books.in_backend()


@check(_SEE_ABOVE)
def step_gives_mid(subject: Subject) -> None:
    env = subject.make()
    seen_mid = False
    for actions, timestep in _timesteps(subject, env, subject.short_run):
        if actions and not timestep.last():
            _expect(StepType.MID, timestep, "within an episode")
            seen_mid = True
            for agent, reward in _by_agent(env, timestep.reward).items():
                if not (isinstance(reward, np.float32) and math.isfinite(reward)):
                    raise Fault("a finite float32 reward", repr(reward), agent)
    if not seen_mid:
        raise Skip("every episode ends on its first step")


@check("Make reset() work after an episode has ended. " + _SEE_ABOVE)
def last_then_reset(subject: Subject) -> None:
    env = subject.make()
    timesteps = (timestep for _, timestep in _timesteps(subject, env, subject.max_steps))
    for timestep in timesteps:
        if timestep.last():
            if env.agents:
                raise Fault("nobody in play after LAST", str(env.agents))
            _expect(StepType.FIRST, next(timesteps), "from the step after LAST")
            return
    raise Skip("no episode ended")


@check(_SEE_ABOVE)
def timesteps_fit_specs(subject: Subject) -> None:
    for _ in _timesteps(subject, ValidateSpecs(subject.make()), subject.max_steps):
        pass


def _run_loop(subject: Subject, env: Environment, episodes: int) -> None:
    env = TimeLimit(env, max(1, subject.short_run // episodes))
    logger = InMemoryLogger()
    loop = make_loop(env, _RandomPlay(subject, env), logger=logger)
    for _ in range(episodes):  # `run` would show a progress bar
        loop.run_episode()
    returns = [result["mean_episode_return"] for result in logger.data]
    if len(returns) != episodes or not np.isfinite(returns).all():
        raise Fault(f"{episodes} finite returns", str(returns))


@check(_SEE_ABOVE)
def loop_runs_one_episode(subject: Subject) -> None:
    _run_loop(subject, subject.make(), 1)


@check("Make reset() work on an instance that has been used. " + _SEE_ABOVE)
def loop_runs_several_episodes(subject: Subject) -> None:
    _run_loop(subject, subject.make(), 3)


@check(_SEE_ABOVE)
def wrappers_stack(subject: Subject) -> None:
    env = subject.make()
    if not any(map(holds_text, env.observation_spaces.values())):
        env = AppendAgentId(StandardizeObservation(FlattenObservation(env)))
        env = FrameStack(env, 2)
    env = ValidateSpecs(ClipReward(StandardizeReward(env)))
    for _ in _timesteps(subject, env, min(subject.max_steps, _WRAPPED_MOVES)):
        pass


@check("Make close() do nothing when there is nothing left to release.")
def closes_twice(subject: Subject) -> None:
    start = subject.episodes[0][0]
    env = subject.make()
    with contextlib.suppress(BackendError):  # what the adapter refuses is no fault of close()
        subject.reset(adapter_probe(books_of(stack_of(env))), start.place.seed)
    env.close()
    env.close()
    if start.probe.used_directly:  # our environment shields its backend from the second call
        with contextlib.suppress(NotImplementedError):  # which PyMARL's base class raises
            call_if_present(env.environment, "close")
