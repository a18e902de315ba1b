"""Folding in any dtype and at any width, so that tiny float64 arrays can test the formulas."""

import contextlib
from unittest import mock

import jaxops
from jaxops.normalization.folding import choice


@contextlib.contextmanager
def forced_fold(implementation="xla"):
    with (
        mock.patch.object(choice, "_is_accurate", lambda unit: True),
        jaxops.default_implementation(f"{implementation}-folded"),
    ):
        yield
