"""Which checks a card gets. Activations come from the table, so a new row is covered at once.

`turn` is the card's number. It rotates dtypes, shapes and options, so the cards differ in them.
"""

from functools import partial

from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support import formula_checks
from tests.support.elementwise_checks import FUSED, alone
from tests.support.formula_checks import glu, modulate, norm, softmax, whole_numbers
from tests.support.ptx.checks import activation, batch_norm, conv_batch_norm, scale_factor
from tests.support.ptx.random_formulas import PARTS, random_formula, random_layout

F32, BF16, F16 = DTYPES = "float32", "bfloat16", "float16"

ALIGNED, RAGGED, WIDE, TINY = (4, 10, 16, 64), (19, 37, 29, 3), (141, 1000), (5, 3)
THREE_MB = (11_719, 64)  # In float32.
LONG = (2089, 200)  # Packed gates, in 25 columns of tiles, and a tail.

NAMES = [*ACTIVATIONS, "mish"]
NORM_OPTIONS = ["", "residual", "residual mask fork", "eval residual"]
FOLD_OPTIONS = ["", "residual", "eval residual fork"]


# Several rows on a warp, one on a warp, one on a block, and more than the registers hold; then the
# same where neither the rows nor the channels come out even.
ROWS = [(70, 16), (24, 768), (4, 4096), (4, 8192), (45, 37), (13, 1000), (3, 2050), (3, 6001)]


def _along_rows(turn):
    """Two neighbouring cards cover all the shapes."""
    for i, shape in enumerate(ROWS[turn % 2 :: 2], turn):
        yield partial(norm, ("layer_norm", "rms_norm")[i % 4 == 3], shape, DTYPES[i % 3])
    yield partial(modulate, ((3, 21, 96), (2, 9, 1152))[turn % 2], DTYPES[(turn + 1) % 3])
    yield partial(softmax, ((37, 50), (3, 5000))[turn % 2], DTYPES[turn % 3])
    yield partial(glu, "silu", ALIGNED, DTYPES[(turn + 1) % 3])
    yield partial(whole_numbers, (40, 64), DTYPES[turn % 3])


def _with_bias(i, name):
    return partial(activation, name, (RAGGED, ALIGNED)[i % 2], DTYPES[i % 3], bias=True)


def _on_every_card(turn):
    for i, name in enumerate(NAMES, turn):
        shape, dtype = (ALIGNED, RAGGED)[i // 4 % 2], DTYPES[(i + 1) % 3]
        yield partial(batch_norm, name, shape, dtype, NORM_OPTIONS[i % 4])
    for i, shape in enumerate([ALIGNED, RAGGED, WIDE], turn):
        yield partial(scale_factor, shape, DTYPES[i % 3])
    # These take the most registers.
    yield partial(batch_norm, "gelu", ALIGNED, (F32, BF16)[turn % 2], "residual mask fork")
    yield partial(conv_batch_norm, "relu", BF16, "residual fork")
    yield from _along_rows(turn)


def to_compile(turn):
    yield from _on_every_card(turn)
    yield from (_with_bias(i, name) for i, name in enumerate(NAMES[turn % 3 :: 3], turn))


def to_execute(turn):
    """Both cards run every activation with a bias and in batch norm. They share the rest."""
    yield from _on_every_card(turn)
    yield from (_with_bias(i, name) for i, name in enumerate(NAMES, turn))
    yield from list(_shared())[turn % 2 :: 2]
    yield from of_users(turn)


def of_users(turn):
    """Formulas such as users write: those that were once compiled wrongly, and random ones."""
    yield partial(formula_checks.truth_of_integers, BF16)
    yield partial(formula_checks.masked_softmax, F32)
    yield from (
        partial(formula_checks.largest_after_a_norm, n) for n in (3, 5, 7, 13)[turn % 2 :: 2]
    )
    yield partial(formula_checks.beside_a_maximum, (8, 256)[turn % 2])
    yield partial((formula_checks.masked_by_a_bias, formula_checks.with_a_scalar_result)[turn % 2])
    yield partial(formula_checks.with_an_unused_result)
    yield partial(formula_checks.exact_geglu, F32)
    for name in list(formula_checks.LOSSES)[turn % 2 :: 2]:
        yield partial(formula_checks.loss, name, (6, 300))
    yield partial(formula_checks.cross_entropy, ((3, 20_001), (16, 1000))[turn % 2], BF16)
    yield from (partial(random_formula, turn * PARTS + i) for i in range(PARTS))
    yield from (partial(random_layout, turn * 6 + i) for i in range(6))


def _shared():
    for i, (name, (argument, _)) in enumerate(FUSED.items()):
        if alone(argument):
            yield partial(
                activation, name, (140, 64), (F32, F32, BF16, F32, F16)[i % 5], bias=False
            )
    for i, name in enumerate(NAMES):
        yield partial(conv_batch_norm, name, DTYPES[i % 3], FOLD_OPTIONS[i // 3 % 3])
    yield partial(activation, "relu6", THREE_MB, F32, bias=True)
    yield partial(activation, "hard_tanh", LONG, BF16, bias=True)
    yield partial(activation, "relu", TINY, F16, bias=True)
    yield partial(batch_norm, None, TINY, BF16, "eval")
    yield partial(batch_norm, "relu", WIDE, F32, "nan")
    yield partial(batch_norm, "relu", ALIGNED, BF16, "residual fork")
    yield partial(scale_factor, (3, 131, 37), F16, vmap=True)
    yield partial(activation, "relu", (3, 999, 3), BF16, bias=True, vmap=True)
    yield partial(batch_norm, "relu", (3, 999, 3), F32, "residual vmap")
    yield partial(norm, "layer_norm", (3, 19, 40), BF16, vmap=True)


WITH_SHARED_MEMORY = partial(norm, "rms_norm", (4, 2048), F32)
WITH_FAULTS = partial(scale_factor, (1622, 40), F32)
# What to replace in its PTX, with what, and what the complaint must then say.
FAULTS = [
    (r"\bmul(\.rn)?\.f32", "add.f32", "y: .* wrong"),
    (r"cvt\.rn\.f32\.s32", "cvt.rn.f32.u32", "y: .* wrong"),
    (r"\bst\.(global\.)?v4.*", "", "is nan"),
    (r"(ld\.(?:global\.)?v4.*\[%rd\d+)\]", r"\1+4]", "not aligned"),
    (r"(st\.(?:global\.)?v4.*\[%rd\d+)\]", r"\1+-16]", "before its buffer|another thread"),
    (r"%ctaid\.x", "0", "another thread"),
    (r"(min\.[su](?:16|32).*, \d+);", r"\g<1>0;", "past its buffer"),  # The last tile steps back.
    (r"\bst(\.(?:global\.)?v4\S*)\s+(\[.*\]), (.*);", r"ld\1 \3, \2;", "never written"),
]
