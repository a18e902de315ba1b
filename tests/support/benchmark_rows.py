"""Rows that go wrong in each way that the GPU benchmark must survive."""

import os
import threading

from jax import ShapeDtypeStruct

from benchmarks.card.row import Decision, JaxProgram, Row, Target
from benchmarks.workloads import Work


def program(function):
    return JaxProgram(lambda: Work(function, (ShapeDtypeStruct((64,), "float32"),)))


def mishaps(setup):
    rivals = {
        "xla": program(lambda x: x + x),
        "right": program(lambda x: 2 * x),
        "wrong": program(lambda x: 2.1 * x),
        "broken": program(lambda x: x.reshape(3)),
    }
    target, decides = Target(("right",), ("xla",), 1.0), Decision("double", 256, "wrong")
    yield Row("mixed", rivals, (target,), decides, agree=tuple(rivals))
    yield Row("crashes", {"xla": JaxProgram(lambda: os._exit(1))})
    yield Row("hangs", {"xla": JaxProgram(threading.Event().wait)}, heavy=True)
