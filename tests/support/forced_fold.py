"""Folding in any dtype and at any width, so that tiny float64 arrays can test the formulas."""

import contextlib
from unittest import mock

import jaxops
from jaxops._ops.normalization.folding import conditions


@contextlib.contextmanager
def forced_fold(implementation="xla"):
    with (
        mock.patch.object(conditions, "_is_accurate", lambda layer: True),
        jaxops.default_implementation(f"{implementation}-folded"),
    ):
        yield
