"""Finds the GPU that holds its job back."""

from .processor import StragglersProcessor
from .report import Straggler

__all__ = ["Straggler", "StragglersProcessor"]
