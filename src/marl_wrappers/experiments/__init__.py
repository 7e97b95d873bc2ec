"""Runs that live in a folder and resume exactly, and the other jobs of the command."""

from marl_wrappers.experiments.collecting import collect
from marl_wrappers.experiments.experiment import load_run, run_experiment
from marl_wrappers.experiments.plotting import plot_runs
from marl_wrappers.experiments.progress import RunSummary

__all__ = ["RunSummary", "collect", "load_run", "plot_runs", "run_experiment"]
