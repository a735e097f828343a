"""Where lesson 04 of release 0.1.0 looks for the closure bug."""

from sparsegrad_lab.labs.grid.recipe import buggy_forward

__all__ = ["buggy_forward"]
