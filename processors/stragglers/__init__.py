"""Finds the GPU that holds its job back."""

from .processor import StragglersProcessor

__all__ = ["StragglersProcessor"]
