"""Joins the Ray cluster of a run with `--ray-actors`."""

import contextlib
import os
import signal
from collections.abc import Iterator

from marl_wrappers.arrays.errors import require_extra
from marl_wrappers.core.interrupts import handled_by
from marl_wrappers.rollouts.policy import Policies

_ADDRESS = "RAY_ADDRESS"


@contextlib.contextmanager
def joined_cluster() -> Iterator[None]:
    """A program that has called `ray.init` itself stays in its cluster, also afterwards."""
    ray = require_extra("ray", "ray")
    if ray.is_initialized():
        yield
        return
    address = os.environ.get(_ADDRESS, "").strip()
    if address in ("", "local"):  # for either, `ray.init` would start a cluster
        raise ValueError(
            f"--ray-actors joins a running cluster, and never starts one. Set {_ADDRESS} to its "
            "address, which `ray start --head` prints. On one machine, use --env-workers."
        )
    # Afterwards the signals have their earlier handlers, and not the one that Ray sets.
    with handled_by(signal.default_int_handler):
        ray.init(address=address)
    try:
        yield
    finally:
        ray.shutdown()


def check_sendable(name: str, policies: Policies) -> None:
    try:
        require_extra("ray", "ray").cloudpickle.dumps(policies)
    except Exception as error:
        raise ValueError(
            f"The policies of {name} cannot be sent to Ray's actors ({error}). Give the learner "
            "`policies` that hold only what they need to act."
        ) from error
