"""Snapshots for backends that are plain Python objects."""

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.core.types import Raw


class CopiedAdapter(Adapter):
    """Copies itself and its backend. The objects that a user may hold stay the same ones."""

    def snapshot(self) -> AttributeCopy:
        return AttributeCopy(self._owners())

    def restore(self, snapshot: AttributeCopy, seed: int | None) -> None:
        snapshot.restore(self._owners(), (), seed)

    def _owners(self) -> list[Raw]:
        outer = self.environment
        inner = getattr(outer, "unwrapped", outer)
        return [outer, self] if inner is outer else [inner, outer, self]
