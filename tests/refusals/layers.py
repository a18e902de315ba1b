import jaxops as j
from refusals.inputs import ACC, IMAGE, KEY, M

REFUSALS = {
    "Dense: x must have a float dtype, got int32": lambda: j.nn.Dense.init(KEY, 3, 2)(ACC),
    "Dense: weight must be an array, got a scalar; make the layer with Dense.init": lambda: (
        j.nn.Dense(3, 2)(M)
    ),
    "Dense: implementation must be None or one of": lambda: j.nn.Dense.init(
        KEY, 3, 2, implementation="palas"
    )(M),
    "Conv2d: groups must divide 5 input and 4 output channels, got 2": lambda: j.nn.Conv2d.init(
        KEY, 5, 4, 3, groups=2
    ),
    "GlobalAvgPool: x must have rank 4, got shape (5, 5, 3)": lambda: j.nn.GlobalAvgPool()(
        IMAGE[0]
    ),
    "Activation: activation must be one of relu": lambda: j.nn.Activation("gelu")(M),
    "Sequential: layers must be Layers, got function": lambda: j.nn.Sequential(
        [j.relu]
    ).init_state(),
    "ResNet: state must come from this model's init_state()": lambda: j.nn.ResNet(
        j.nn.Flatten(), (), None
    )(IMAGE, None, training=True),
    "Sequential: state must come from init_state()": lambda: j.nn.Sequential([j.nn.Flatten()])(
        M, None, training=True
    ),
}
