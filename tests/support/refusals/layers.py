import jax
import jax.numpy as jnp

import jaxops as j
from jaxops import nn
from tests.support.refusals.inputs import ACC, IMAGE, KEY, M


def unit():
    return nn.ConvNorm(nn.Conv2d.init(KEY, 3, 3, 1), nn.BatchNorm.init(3))


class Forgetful(nn.ConvNorm):
    def init_state(self):
        return self.norm.init_state()


def with_state(model):
    return model, model.init_state()


def frozen_unit():
    return nn.freeze(*with_state(unit()), lambda m: m)


WHEN_MADE = {
    "Dense: implementation must be None or one of": lambda: nn.Dense.init(
        KEY, 3, 2, implementation="palas"
    ),
    "Dense: activation must be one of relu": lambda: nn.Dense.init(KEY, 3, 2, activation="rellu"),
    "Dense: in_features must be at least 1, got 0": lambda: nn.Dense.init(KEY, 0, 2),
    "Conv2d: groups must divide 5 input and 4 output channels, got 2": lambda: nn.Conv2d.init(
        KEY, 5, 4, 3, groups=2
    ),
    "Conv2d: stride must be at least 1, got 0": lambda: nn.Conv2d.init(KEY, 3, 4, 3, stride=0),
    "Conv2d: padding must be": lambda: nn.Conv2d.init(KEY, 3, 4, 3).replace(padding="same"),
    "Conv1d: window must be an int, got (3, 3)": lambda: nn.Conv1d.init(KEY, 3, 4, (3, 3)),
    "ConvTranspose2d: output_padding must be at least 0": lambda: nn.ConvTranspose2d.init(
        KEY, 3, 4, 3, output_padding=-1
    ),
    "BatchNorm: decay must be between 0 and 1, got 9": lambda: nn.BatchNorm.init(3, decay=9),
    "BatchNorm: eps must be a number, got '1e-5'": lambda: nn.BatchNorm.init(3, eps="1e-5"),
    "GroupNorm: groups must divide the 6 channels, got 4": lambda: nn.GroupNorm.init(6, 4),
    "LayerNorm: eps must be at least 0": lambda: nn.LayerNorm.init(6, eps=-1.0),
    "MaxPool: window must be at least 1, got 0": lambda: nn.MaxPool(0),
    "Upsample: scale must be a Python int, got 1.5": lambda: nn.Upsample(1.5),
    'Upsample: method must be "nearest", "bilinear" or': lambda: nn.Upsample(2, "cubic"),
    "Upsample: scale must be None if there is a size, got 2 and 7": lambda: nn.Upsample(2, size=7),
    "Upsample: align_corners must be False with": lambda: nn.Upsample(size=7, align_corners=True),
    "AdaptiveAvgPool: size must be at least 1, got 0": lambda: nn.AdaptiveAvgPool((2, 0)),
    "AvgPool: stride must be an int or a (depth, height, width) triple": lambda: nn.AvgPool(
        (2, 2, 2), (2, 2)
    ),
    'Conv3d: padding_mode must be "zeros", "reflect"': lambda: nn.Conv3d.init(
        KEY, 3, 4, 1, padding_mode="wrap"
    ),
    "ConvTranspose1d.init: got the unknown keyword 'padding_mode'": lambda: nn.ConvTranspose1d.init(
        KEY, 3, 4, 1, padding_mode="reflect"
    ),
    "Dropout: rate must be between 0 and 1, got 20": lambda: nn.Dropout(20),
    "Activation: activation must be one of relu": lambda: nn.Activation("gelü"),
    "Lambda: function must not belong to a layer": lambda: nn.Lambda(unit().conv.apply),
    "BatchNorm: activation must not belong to a layer": lambda: nn.BatchNorm.init(
        3, activation=unit().conv.apply
    ),
    "Sequential: layers must be Layers, got function": lambda: nn.Sequential([j.relu]),
    "Sequential: layers must be Layers, got the class Flatten": lambda: nn.Sequential([nn.Flatten]),
    "Sequential: layers must be a list or tuple of layers, got generator": lambda: nn.Sequential(
        nn.Flatten() for _ in range(2)
    ),
    "ResidualBlock: path must have at least one layer": lambda: nn.ResidualBlock([]),
    'ResidualBlock: add must be "inside", "after" or None': lambda: nn.ResidualBlock(
        [unit()], add="before"
    ),
    "Conv2d: the class takes the parameters themselves, got the number 3": lambda: nn.Conv2d(
        3, 8, 3
    ),
    "Dense: the class takes the parameters themselves": lambda: nn.Dense(weight=3, bias=2),
    "BatchNorm: the class takes the parameters themselves": lambda: nn.BatchNorm(8),
    "Conv2d.init: got the unknown keyword 'bias'; pass use_bias": lambda: nn.Conv2d.init(
        KEY, 3, 8, 3, bias=True
    ),
    "Dense.init: got the unknown keyword 'bias'; pass use_bias": lambda: nn.Dense.init(
        KEY, 3, 8, bias=False
    ),
    "BatchNorm.init: got the unknown keyword 'momentum'; the settings are": lambda: (
        nn.BatchNorm.init(3, momentum=0.1)
    ),
    "Dense.init: weight_init must be one of jax.nn.initializers, got 0": lambda: nn.Dense.init(
        KEY, 3, 2, weight_init=0
    ),
    "Dense.init: weight_init must return an array of shape (3, 2)": lambda: nn.Dense.init(
        KEY, 3, 2, weight_init=jax.nn.initializers.he_normal
    ),
    "LayerNorm.init: weight_init must take (key, shape, dtype)": lambda: nn.LayerNorm.init(
        3, weight_init=jax.nn.initializers.normal()
    ),
    "Attention: heads must divide 6 features, got 4": lambda: nn.Attention.init(KEY, 6, 4),
    "Embedding: dtype must be a float dtype": lambda: nn.Embedding.init(KEY, 6, 4, dtype=int),
    "Frozen: make one with freeze": lambda: nn.Frozen(unit()),
}

WHEN_CALLED = {
    "Embedding: x must have an integer dtype, got float32": lambda: nn.Embedding(M)(M),
    "Attention: x must have shape (N, ..., C)": lambda: nn.Attention.init(KEY, 3, 1)(M),
    "Attention: state must not be an array": lambda: nn.Attention.init(KEY, 3, 1)(IMAGE, IMAGE),
    "Attention: mask must have rank 4": lambda: nn.Attention.init(KEY, 3, 1)(IMAGE, mask=M > 0),
    "Dense: x must have a float dtype, got int32": lambda: nn.Dense.init(KEY, 3, 2)(ACC),
    "GlobalAvgPool: x must have rank 3, 4 or 5": lambda: nn.GlobalAvgPool()(M),
    "Upsample: scale must be an int, got (2, 2)": lambda: nn.Upsample((2, 2))(IMAGE[0]),
    "LayerScale: x must have 1 channels on its last axis": lambda: nn.LayerScale.init(1)(IMAGE),
    "Dropout: training needs one PRNG key, got None": lambda: nn.Dropout(0.5)(M, training=True),
    "Dropout: training needs one PRNG key, got 42": lambda: nn.Sequential([nn.Dropout(0.5)])(
        M, (None,), training=True, key=42
    ),
    "Sequential: layers must be Layers, got str": lambda: nn.Sequential(["relu"]).init_state(),
    "ResNet: state must be this model's, got a NoneType": lambda: nn.ResNet(nn.Flatten(), (), None)(
        IMAGE, None, training=True
    ),
    "ResNet: state must be this model's, got none for head": lambda: nn.ResNet(
        nn.MaxPool(1), (), nn.BatchNorm.init(3)
    )(IMAGE, {"stem": None, "stages": ()}, training=False),
    "ResNet: state must be this model's, got other entries than those of stages": lambda: nn.ResNet(
        nn.MaxPool(1), [[unit()]], None
    )(IMAGE, {"stages": [[unit().init_state()]] * 2}, training=False),
    "Sequential: state must come from init_state()": lambda: nn.Sequential([nn.Flatten()])(
        M, None, training=True
    ),
    "ResidualBlock: state must be this model's, got none for path[0]": lambda: nn.ResidualBlock(
        [unit()]
    )(IMAGE, None, training=True),
    "ResidualBlock: residual must broadcast to shape": lambda: nn.ResidualBlock([nn.MaxPool()])(
        IMAGE, {"path": (None,), "shortcut": None}, training=True
    ),
}

WHEN_ADAPTED = {
    "Frozen: state must be what freeze returned, which holds": lambda: frozen_unit()[0](
        IMAGE, unit().init_state()
    ),
    "Frozen: state must be what freeze returned, got that of init_state()": lambda: frozen_unit()[
        0
    ](IMAGE, frozen_unit()[0].init_state()),
    "freeze: where must be a function": lambda: nn.freeze(*with_state(unit()), ["conv"]),
    "freeze: where must return layers of the model that it is given, got another": lambda: (
        nn.freeze(*with_state(unit()), lambda m: unit().conv)
    ),
    "Forgetful: state must be a dict with the entries conv and norm": lambda: nn.freeze(
        *with_state(Forgetful(unit().conv, unit().norm)), lambda m: m.conv
    ),
    "freeze: state must be this model's": lambda: nn.freeze(
        nn.ResidualBlock([unit()]), None, lambda m: m.path
    ),
    "unfreeze: where must return whole frozen layers": lambda: nn.unfreeze(
        *frozen_unit(), lambda m: m.conv
    ),
    "recalibrate: batches must yield at least one batch": lambda: nn.recalibrate(
        *with_state(unit()), iter([])
    ),
    "for_inference: stats.mean must have shape (3,)": lambda: nn.for_inference(
        unit(), j.RunningStats.init(1)
    ),
    "for_inference: int8 must be True with examples": lambda: nn.for_inference(
        *with_state(unit()), examples=IMAGE
    ),
    "for_inference: leave_out must be a function": lambda: nn.for_inference(
        *with_state(unit()), True, leave_out=["conv"]
    ),
    "for_inference: tolerance must be at least 0 and come with examples": lambda: nn.for_inference(
        *with_state(unit()), True, tolerance=0.1
    ),
    "for_inference: examples must be measured outside jit": lambda: jax.eval_shape(
        lambda x: nn.for_inference(*with_state(unit()), True, examples=x), IMAGE
    ),
    "carry_state: each source must be a pair (model, state)": lambda: nn.carry_state(
        unit(), *with_state(unit())
    ),
    "carry_state: model must have a layer of each source": lambda: nn.carry_state(
        unit(), with_state(unit())
    ),
    "summary: model must be a Layer, got tuple": lambda: nn.summary(
        with_state(unit()), jax.ShapeDtypeStruct((1, 2, 2, 3), jnp.float32)
    ),
}

REFUSALS = WHEN_MADE | WHEN_CALLED | WHEN_ADAPTED
