"""`legal_actions_fn`: the masks come from the user's function, and not from the backend."""

from collections.abc import Callable
from typing import Any

from marl_wrappers.core.adapter import JointStep, ParallelAdapter, SequentialAdapter, Turn
from marl_wrappers.core.types import Agent, EnvType, Options, Raw
from marl_wrappers.stepping.episode import AdapterType, detached
from marl_wrappers.stepping.forwarding import ForwardingAdapter, flagged, staying

LegalActionsFn = Callable[[Raw, Any], Raw]
"""From the backend and an agent to a mask."""


class _Masks(ForwardingAdapter[AdapterType]):
    """It asks for those in play and those just truncated. A terminated agent has no mask."""

    def __init__(self, inner: AdapterType, function: LegalActionsFn) -> None:
        super().__init__(inner)
        self._function = function

    def _unchanging(self) -> list[Any]:
        return [*super()._unchanging(), self._function]

    def _mask_of(self, agent: Agent) -> Raw:
        return detached(self._function(self.environment, agent))  # it may reuse one array


class _ParallelMasks(_Masks[ParallelAdapter], ParallelAdapter):
    _playing: frozenset[Agent] = frozenset()

    def reset(self, seed: int | None, options: Options) -> JointStep:
        self._playing = frozenset()
        return self._masked(JointStep(*self.inner.reset(seed, options)))

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        return self._masked(JointStep(*self.inner.step(actions)))

    def _masked(self, step: JointStep) -> JointStep:
        cut_short = (self._playing & flagged(step.truncations)) - flagged(step.terminations)
        self._playing = frozenset(staying(step))
        asked = (self._playing | cut_short).intersection(step.observations)
        masks = {agent: self._mask_of(agent) for agent in self.action_spaces if agent in asked}
        return step._replace(legal_actions=masks)


class _SequentialMasks(_Masks[SequentialAdapter], SequentialAdapter):
    _terminated = False

    def reset(self, seed: int | None, options: Options) -> Turn:
        return self._masked(Turn(*self.inner.reset(seed, options)))

    def step(self, action: Any) -> Turn:
        return self._masked(Turn(*self.inner.step(action)))

    def interrupt(self) -> Turn:
        return self._masked(Turn(*self.inner.interrupt()))

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        observation, _ = self.inner.observe(agent)
        return observation, None if self._terminated else self._mask_of(agent)

    def _masked(self, turn: Turn) -> Turn:
        self._terminated = turn.agent is None and not turn.truncated
        exits = [
            each._replace(legal_actions=self._mask_of(each.agent)) if each.truncated else each
            for each in turn.exits or ()
        ]
        return turn._replace(exits=exits)


ADAPTERS = {EnvType.PARALLEL: _ParallelMasks, EnvType.SEQUENTIAL: _SequentialMasks}
