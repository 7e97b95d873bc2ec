"""The base of the adapters whose backends are plain Python objects."""

from marl_wrappers.adapters.calling import call_if_present
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.stepping.adapter import Adapter


class CopiedAdapter(Adapter):
    """A snapshot copies it and its backend. Objects that a user may hold stay the same ones."""

    def render(self) -> Raw:
        return call_if_present(self.environment, "render")

    def close(self) -> None:
        call_if_present(self.environment, "close")

    def snapshot(self) -> AttributeCopy:
        return AttributeCopy(self._owners())

    def restore(self, snapshot: AttributeCopy, seed: int | None) -> None:
        snapshot.restore(self._owners(), (), seed)

    def _owners(self) -> list[Raw]:
        outer = self.environment
        inner = getattr(outer, "unwrapped", outer)
        return [outer, self] if inner is outer else [inner, outer, self]
