"""Checks that an environment keeps the contract, on its raw backend and through this library."""

from marl_wrappers.testing.report import CheckResult, Report
from marl_wrappers.testing.runner import check_environment, parametrize_with_checks, reproduce

__all__ = ["CheckResult", "Report", "check_environment", "parametrize_with_checks", "reproduce"]
