"""The base of the adapters that give an option to any other adapter."""

from collections.abc import Mapping
from typing import Any, Generic

from marl_wrappers.core.adapter import Adapter, JointStep
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.core.spaces import Space
from marl_wrappers.core.types import Agent, Saved
from marl_wrappers.stepping.episode import AdapterType


class ForwardingAdapter(Adapter, Generic[AdapterType]):
    """An adapter around another. A subclass adds `reset` and `step`."""

    def __init__(self, inner: AdapterType) -> None:
        super().__init__(inner.observation_spaces, inner.action_spaces, inner.environment)
        self.inner = inner

    def state_space(self) -> Space | None:
        return self.inner.state_space()

    def state(self) -> Any:
        return self.inner.state()

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        return self.inner.infos()

    def render(self) -> Any:
        return self.inner.render()

    def snapshot(self) -> Saved:
        return self.inner.snapshot(), AttributeCopy([self], self._unchanging())

    def restore(self, snapshot: Saved, seed: Any) -> None:
        inner, own = snapshot
        self.inner.restore(inner, seed)
        own.restore([self], self._unchanging(), None)

    def _unchanging(self) -> list[Any]:
        """What a snapshot of this adapter's own attributes leaves out."""
        return [self.inner, self.environment, self.observation_spaces, self.action_spaces]

    def close(self) -> None:
        self.inner.close()


def innermost(adapter: Adapter) -> Adapter:
    """The adapter that drives the backend itself."""
    while isinstance(adapter, ForwardingAdapter):
        adapter = adapter.inner
    return adapter


def flagged(flags: Mapping[Agent, Any]) -> set[Agent]:
    return {agent for agent, flag in flags.items() if flag}


def staying(step: JointStep) -> set[Agent]:
    """Those who are in play after a step."""
    listed = step.observations if step.agents is None else step.agents
    return set(listed) - flagged(step.terminations) - flagged(step.truncations)
