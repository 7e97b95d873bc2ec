"""Keeps the random numbers of one VMAS simulator apart from the user's and from other ones'."""

# ruff: noqa: NPY002 (VMAS draws from the global generator)

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from marl_wrappers.arrays.nests import Raw


@contextlib.contextmanager
def users_generators_kept(device: torch.device) -> Iterator[None]:
    """VMAS puts back only the CPU's generators, and not even those after an exception."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    cpu_state, device_state = torch.get_rng_state(), _get_device_state(device)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        torch.set_rng_state(cpu_state)
        _set_device_state(device, device_state)


class VmasGenerators:
    """One simulator's own state of the global generators.

    Args:
        shared: The list `vmas_random_state`, in which all of VMAS's instances keep one state.
        device: That of the simulator. If it is no CPU, it has a further generator.
    """

    def __init__(self, shared: list[Raw], device: torch.device) -> None:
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
        with users_generators_kept(self._device):
            try:
                self._shared[:] = self._own
                _set_device_state(self._device, self._own_device_state)
                yield
                self._own = list(self._shared)
                self._own_device_state = _get_device_state(self._device)
            finally:
                self._shared[:] = theirs


def _get_device_state(device: torch.device) -> Raw:
    return None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def _set_device_state(device: torch.device, state: Raw) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).set_rng_state(state, device)
