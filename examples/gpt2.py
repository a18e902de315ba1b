"""Fine-tune GPT-2 on a text file, in less memory.

    python examples/gpt2.py book.txt --output tuned.safetensors

The model and its loss are ordinary JAX, and one line adds `jaxops.accelerate`. Before training, the
script prints the memory and the time of a step with and without that line.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax import Array
from tokenizers import CompiledTokenizer, Tokenizer
from tqdm import tqdm

import command_line
import jaxops

LOSS_SCALE = 1024.0  # Keeps small gradients from vanishing in float16.


class Pretrained(NamedTuple):
    params: dict[str, Any]
    """Under the hub's names. The layers' weights are stacked under "h", for a scan."""
    heads: int
    tokenizer: CompiledTokenizer


def layer_norm(x: Array, params: Any, name: str) -> Array:
    wide = x.astype(jnp.float32)
    unit = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    scale, bias = (params[f"{name}.{part}"][None, None] for part in ("weight", "bias"))
    return (unit * scale + bias).astype(x.dtype)


def dense(x: Array, params: Any, name: str) -> Array:
    weight, bias = (params[f"{name}.{part}"].astype(x.dtype) for part in ("weight", "bias"))
    return x @ weight + bias[None, None]


def logits_of(params: Any, tokens: Array, heads: int, dtype: Any) -> Array:
    def layer(x: Array, own: Any) -> tuple[Array, None]:
        qkv = jnp.split(dense(layer_norm(x, own, "ln_1"), own, "attn.c_attn"), 3, axis=-1)
        q, k, v = (a.reshape(*tokens.shape, heads, -1) for a in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        is_earlier = jnp.tri(tokens.shape[1], dtype=bool)[None, None]
        weights = jax.nn.softmax(jnp.where(is_earlier, scores / q.shape[-1] ** 0.5, -jnp.inf))
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(dtype), v)
        x += dense(attended.reshape(x.shape), own, "attn.c_proj")
        hidden = jax.nn.gelu(dense(layer_norm(x, own, "ln_2"), own, "mlp.c_fc"))
        return x + dense(hidden, own, "mlp.c_proj"), None

    table = params["wte.weight"]
    x = table[tokens] + params["wpe.weight"][None, : tokens.shape[1]]
    x, _ = jax.lax.scan(layer, x.astype(dtype), params["h"])
    # GPT-2's logits all lie near -100, where half precision is coarse. Centring changes no loss.
    return layer_norm(x, params, "ln_f") @ (table - table.mean(0, keepdims=True)).astype(dtype).T


def next_token_loss(params: Any, tokens: Array, heads: int, dtype: Any) -> Array:
    logits = logits_of(params, tokens[:, :-1], heads, dtype).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def training_step(loss: Callable[..., Array], optimizer: optax.GradientTransformation) -> Any:
    def step(params: Any, moments: Any, tokens: Array) -> tuple[Any, Any, Array]:
        value, grads = jax.value_and_grad(lambda p: LOSS_SCALE * loss(p, tokens))(params)
        grads = jax.tree.map(lambda g: g / LOSS_SCALE, grads)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, value / LOSS_SCALE

    return jax.jit(step, donate_argnums=(0, 1))


def load(model: str) -> Pretrained:
    """`model` is a name on the hub, or a folder with the same three files."""

    def file(name: str) -> str:
        is_local = (folder := Path(model).expanduser()).is_dir()
        return str(folder / name) if is_local else huggingface_hub.hf_hub_download(model, name)

    config = json.loads(Path(file("config.json")).read_text(encoding="utf-8"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"--model must be of the type gpt2, got {config.get('model_type')!r}")
    saved = safetensors.numpy.load_file(file("model.safetensors"))
    saved = {name.removeprefix("transformer."): np.float32(x) for name, x in saved.items()}
    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    params: dict[str, Any] = {
        n: x for n, x in saved.items() if n.startswith(("wte", "wpe", "ln_f"))
    }
    params["h"] = {
        name: np.stack([saved[f"h.{i}.{name}"] for i in range(config["n_layer"])])
        for name in (f"{part}.{kind}" for part in parts for kind in ("weight", "bias"))
    }
    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    return Pretrained(params, config["n_head"], tokenizer.compile())


def save(params: Any, path: Path) -> None:
    """Write the weights as the hub's model.safetensors has them."""
    params = jax.device_get(params)
    layers = {f"h.{i}.{name}": x for name, xs in params.pop("h").items() for i, x in enumerate(xs)}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(params | layers, path, {"format": "pt"})


def random_passages(tokens: np.ndarray, batch: int, context: int) -> Iterator[np.ndarray]:
    passages = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)
    generator = np.random.default_rng(0)
    while True:
        yield passages[generator.integers(len(passages), size=batch)]


def measured(name: str, step: Any, optimizer: Any, params: Any, tokens: np.ndarray) -> Any:
    """Print a step's scratch memory, its time and its first loss. Return it, compiled."""
    state = jax.device_put((params, optimizer.init(params)), may_alias=False)
    compiled = step.lower(*state, tokens).compile()
    print(
        f"{name}: {compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB of scratch, ",
        end="",
    )
    seconds, losses = [], []
    for _ in range(4):
        start = time.perf_counter()
        *state, loss = jax.block_until_ready(compiled(*state, tokens))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    print(f"{statistics.median(seconds[1:]):.3f} s a step, first loss {losses[0]:.4f}", flush=True)
    return compiled


def arguments(argv: list[str] | None) -> argparse.Namespace:
    device = jax.devices()[0]
    dtype = "float32" if device.platform == "cpu" else "bfloat16"
    if device.platform == "gpu" and float(device.compute_capability) < 8:
        dtype = "float16"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=command_line.user_path, help="a text file in UTF-8")
    add("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    add("--steps", type=int, default=100)
    add("--batch", type=int, default=1 if device.platform == "cpu" else 4)
    add("--context", type=int, default=1024, help="tokens in a passage (default: 1024)")
    add("--learning-rate", type=float, default=5e-5)
    add("--dtype", choices=["float32", "bfloat16", "float16"], default=dtype)
    add("--output", type=command_line.user_path, help="a file for the new weights")
    args = parser.parse_args(argv)
    for option in ("steps", "batch", "context", "learning_rate"):
        if not getattr(args, option) > 0:
            parser.error(
                f"--{option.replace('_', '-')} must be above 0, got {getattr(args, option)}"
            )
    if args.output:
        command_line.check_writable(parser, "--output", args.output)
    return args


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    text = args.text.read_text(encoding="utf-8")
    params, heads, tokenizer = load(args.model)
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if args.context > (most := min(len(params["wpe.weight"]), len(tokens) - 1)):
        raise ValueError(
            f"--context must be at most {max(most, 0)} for this model and a text of "
            f"{len(tokens)} tokens, got {args.context}"
        )
    batches = random_passages(tokens, args.batch, args.context)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    optimizer = optax.apply_if_finite(optimizer, args.steps)  # float16 can overflow.

    loss = functools.partial(next_token_loss, heads=heads, dtype=args.dtype)
    accelerated = jaxops.accelerate(loss)  # The one line.

    first = next(batches)
    step = measured(
        "with accelerate", training_step(accelerated, optimizer), optimizer, params, first
    )
    try:
        measured("without", training_step(loss, optimizer), optimizer, params, first)
    except jax.errors.JaxRuntimeError as error:  # Such as running out of memory.
        print(f"the step without accelerate failed: {str(error).splitlines()[0]}")

    moments, values = optimizer.init(params), []
    for _ in (progress := tqdm(range(args.steps), unit="step")):
        params, moments, value = step(params, moments, next(batches))
        values.append(float(value))
        progress.set_postfix(loss=f"{values[-1]:.3f}")
    print(f"loss of the last steps: {np.mean(values[-10:]):.4f}")
    if skipped := int(moments.total_notfinite):
        print(f"{skipped} steps were skipped, since their gradients were not finite")
    if args.output:
        save(params, args.output)


if __name__ == "__main__":
    command_line.run(main)
