"""Drives each kind of backend as its own interface prescribes, and notes what it says."""

from marl_wrappers.stepping.adapter import WaitingAdapter
from marl_wrappers.stepping.building import AnyBooks
from marl_wrappers.testing.probes import backends
from marl_wrappers.testing.probes.adapters import BatchedProbe, JointProbe, TurnProbe, WaitingProbe
from marl_wrappers.testing.probes.probe import Probe

# By name, since importing an adapter would load its backend.
_BY_ADAPTER: dict[str, type[Probe]] = {
    "DmEnvAdapter": backends.SeededWhenMadeProbe,
    "GymAdapter": backends.GymProbe,
    "OpenSpielAdapter": backends.OpenSpielProbe,
    "PettingZooAECAdapter": backends.AECProbe,
    "PettingZooParallelAdapter": backends.PettingZooProbe,
    "RLlibAdapter": backends.RLlibProbe,
    "SMACAdapter": backends.SMACProbe,
    "TextArenaAdapter": backends.TextArenaProbe,
}


def probe_for(books: AnyBooks) -> Probe:
    """The probe for the backend's convention, or else one that drives its adapter."""
    for kind in type(books.adapter).__mro__:
        if kind.__module__.startswith("marl_wrappers.") and kind.__name__ in _BY_ADAPTER:
            return _BY_ADAPTER[kind.__name__](books)
    return adapter_probe(books)


def adapter_probe(books: AnyBooks) -> Probe:
    """Drives the adapter, even if its backend has a probe of its own."""
    if books.layout.batched:
        return BatchedProbe(books)
    if isinstance(books.adapter, WaitingAdapter):
        return WaitingProbe(books)
    return (TurnProbe if books.adapter.env_type == "sequential" else JointProbe)(books)
