"""Turns events and metrics into alerts and repair requests, by rules that are data."""

from .processor import ClassifyProcessor
from .reference import RuleHelp, describe_default_rules

__all__ = ["ClassifyProcessor", "RuleHelp", "describe_default_rules"]
