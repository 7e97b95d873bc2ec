"""`to_sb3`. It is apart from its class, so that it can be imported without Stable-Baselines3."""

from typing import TYPE_CHECKING, Any

from marl_wrappers.arrays.errors import require_extra
from marl_wrappers.exports.base import VectorExportable, environment_for
from marl_wrappers.exports.farama import InfoKeys
from marl_wrappers.vector.factory import make_vector

if TYPE_CHECKING:
    from marl_wrappers.exports.sb3_vec_env import SB3Export


def to_sb3(
    venv: VectorExportable,
    *,
    replace_masked: bool = False,
    info_keys: InfoKeys = None,
    **options: Any,
) -> "SB3Export":
    """Returns a Stable-Baselines3 `VecEnv` in which each agent of each row is one environment.

    The agents of row 0 come first, then those of row 1, and so on. A row is reset on the step that
    ends its episode, and `info` then has `terminal_observation` and `TimeLimit.truncated`.
    MaskablePPO finds the masks by itself. The attribute `environment` is the vector beneath.

    Args:
        venv: A parallel vector, or what `make_vector` takes. Its agents must have equal spaces, and
            be in play for the whole episode, as they are with `keep_all_agents=True`.
        replace_masked: As in `to_gymnasium`.
        info_keys: The entries of the backend's `info` to pass on. By default all are passed on.
            `[]` is faster, since then none is fetched. This does not affect the mask.
        **options: For `make_vector`, such as `num_envs`.
    """
    require_extra("stable_baselines3", "sb3")
    from marl_wrappers.exports.sb3_vec_env import SB3Export

    with environment_for(venv, "to_sb3", options, make_vector) as ours:
        return SB3Export(ours, replace_masked, info_keys)
