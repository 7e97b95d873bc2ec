"""Simulators that own their loop."""

from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv

__all__ = ["ExternalMultiAgentEnv"]
