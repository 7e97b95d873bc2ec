"""The real `UnityEnvironment`, talking to a script in place of a Unity build, with no socket."""

import atexit
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from mlagents_envs import base_env, rpc_utils
from mlagents_envs.communicator import Communicator
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
from mlagents_envs.environment import UnityEnvironment

# This ML-Agents uses np.bool, which NumPy 1.26 lacks.
base_env.np = rpc_utils.np = SimpleNamespace(**vars(np) | {"bool": np.bool_})


class Brain(NamedTuple):
    continuous: int = 0
    branches: tuple = (3,)
    sensors: tuple = ((1,),)


class Report(NamedTuple):
    """What Unity says of one agent. Every sensor is filled with `sees`."""

    id: int
    sees: float = 0
    reward: float = 0
    done: bool = False
    interrupted: bool = False
    forbidden: tuple = ()
    group_id: int = 0
    group_reward: float = 0


class Script(Communicator):
    """Plays `frames`, each a dict of reports by behaviour, from the start after every reset."""

    def __init__(self, brains, frames):
        self.brains = brains
        self.frames = frames if callable(frames) else lambda t: frames[t] if t < len(frames) else {}
        self.time, self.declared, self.received, self.closed = 0, set(), [], False

    def initialize(self, inputs, poll_callback=None):
        output = UnityOutputProto()
        output.rl_initialization_output.communication_version = UnityEnvironment.API_VERSION
        output.rl_initialization_output.capabilities.baseRLCapabilities = True
        return output

    def exchange(self, inputs, poll_callback=None):
        if inputs.rl_input.command == RESET:
            self.time, self.received = 0, []
        else:
            self.time += 1
            self.received.append(
                {
                    name: [
                        (list(a.continuous_actions), list(a.discrete_actions)) for a in sent.value
                    ]
                    for name, sent in inputs.rl_input.agent_actions.items()
                }
            )
        output = UnityOutputProto()
        for name, reports in self.frames(self.time).items():
            for report in reports:
                self._declare(name, output)
                self._describe(report, self.brains[name], output.rl_output.agentInfos[name])
        return output

    def _declare(self, name, output):
        if name not in self.declared:
            self.declared.add(name)
            brain = self.brains[name]
            spec = output.rl_initialization_output.brain_parameters.add(brain_name=name).action_spec
            spec.num_continuous_actions = brain.continuous
            spec.num_discrete_actions = len(brain.branches)
            spec.discrete_branch_sizes.extend(brain.branches)

    def _describe(self, report, brain, infos):
        info = infos.value.add(
            id=report.id,
            reward=report.reward,
            done=report.done,
            max_step_reached=report.interrupted,
            action_mask=map(bool, report.forbidden),
            group_id=report.group_id,
            group_reward=report.group_reward,
        )
        for shape in brain.sensors:
            info.observations.add(shape=shape).float_data.data.extend(
                [report.sees] * int(np.prod(shape))
            )

    def close(self):
        self.closed = True


class Scene(UnityEnvironment):
    def __init__(self, brains, frames):
        self.script = Script(brains, frames)
        super().__init__()
        atexit.unregister(self._close)

    def _get_communicator(self, worker_id, base_port, timeout_wait):
        return self.script


def respawning():
    """Two agents that see the time and earn 1 a step. Id 7 lives 2 steps; id 9 decides every 3."""

    def frame(t):
        reports = [Report(7, t, 1 if t else 0)]
        if t and t % 2 == 0:
            reports = [Report(7, t, 1, done=True), Report(7, -t)]
        if t % 3 == 0:
            reports.append(Report(9, t, 3 if t else 0))
        return {"ball": reports}

    return Scene({"ball": Brain()}, frame)
