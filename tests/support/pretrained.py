"""Real timm models from Hugging Face, shared by the tests of loading and saving."""

import functools
from pathlib import Path

import huggingface_hub
import jax
import numpy as np

from jaxops import nn
from tests.support.basics import timm_weights

HUB_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2_100": "timm/mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
}
IMAGES = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)


@functools.cache
def hub_folder(name):
    timm_weights("resnet18")  # Skips the test if there is no network.
    huggingface_hub.hf_hub_download(HUB_NAMES[name], "model.safetensors")
    return Path(huggingface_hub.hf_hub_download(HUB_NAMES[name], "config.json")).parent


def pretrained(name):
    return nn.load_pretrained(hub_folder(name))


@jax.jit
def logits_of(model, state):
    return model(IMAGES, state, training=False)[0]
