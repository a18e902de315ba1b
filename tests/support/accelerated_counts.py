"""Accelerated programs over Flax's, counted for an H100. Each job runs in its own process."""

import functools
import json
import sys

from benchmarks.measuring import offline
from benchmarks.peers import flax_convnext, flax_layers, flax_unet, flax_vit, norm_stacks
from benchmarks.suites.accelerate import DEFAULTS, GPU_LAYER, classifier_step, counts


def ratios(make, default):
    flax, own = counts(make, default)
    return own.over(flax)._asdict()


def networks():
    """With few blocks, since the whole networks take minutes to compile."""
    steps = {
        "ConvNeXt": functools.partial(classifier_step, *flax_convnext.convnext_tiny((2,))),
        "ViT": functools.partial(classifier_step, *flax_vit.vit_b(1)),
        "U-Net": functools.partial(flax_unet.step_work, flax_unet.UNet((1,), 0)),
    }
    return {name: ratios(make, "pallas-large") for name, make in steps.items()}


def layers(job, *names):
    work = flax_layers.work
    return {
        n: ratios(functools.partial(work, n, job, GPU_LAYER, "bfloat16"), "auto") for n in names
    }


def norms(name):
    found = {}
    for form in norm_stacks.FORMS:
        plain, *own = counts(functools.partial(norm_stacks.work, name, form), *DEFAULTS)
        for default, count in zip(DEFAULTS, own, strict=True):
            found[f"{form}, {default}"] = count.over(plain)._asdict()
    return found


if __name__ == "__main__":
    offline.devices("h100")
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
