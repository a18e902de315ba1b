"""The GPT-2 example, on a tiny model of its own and on the hub's weights."""

import json
import re

import huggingface_hub
import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import gpt2
import jaxops
from tests.support.basics import IN_CI, normal

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
LAYER = {
    "ln_1": (16,),
    "attn.c_attn": (16, 48),
    "attn.c_proj": (16, 16),
    "ln_2": (16,),
    "mlp.c_fc": (16, 32),
    "mlp.c_proj": (32, 16),
}


@pytest.fixture
def folder(tmp_path):
    def weights(parts, *stack):
        return {
            f"{part}.{kind}": normal(part + kind, (*stack, *own)) / 4
            for part, shape in parts.items()
            for kind, own in [("weight", shape), ("bias", shape[-1:])]
        }

    tables = {"wte.weight": normal("wte", (512, 16)), "wpe.weight": normal("wpe", (512, 16)) / 9}
    params = tables | weights({"ln_f": (16,)}) | {"h": weights(LAYER, 2)}
    gpt2.save(params, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "n_layer": 2, "n_head": 2})
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 90))
    return tmp_path


@pytest.mark.slow
def test_both_steps_have_the_same_loss_and_the_model_learns(folder, capsys):
    options = ["--context", "512", "--steps", "30", "--learning-rate", "0.03"]
    tuned = folder / "model.safetensors"
    gpt2.main([str(folder / "text.txt"), "--model", str(folder), *options, "--output", str(tuned)])
    printed = capsys.readouterr()
    ours, plain = np.float64(re.findall(r"(\d+) MB of scratch, .* first loss (.*)", printed.out))
    assert ours[1] == pytest.approx(plain[1], abs=2e-4)
    assert ours[0] < 0.7 * plain[0]
    assert "30/30" in printed.err
    params, heads, _ = gpt2.load(str(folder))
    loss = jax.jit(lambda p: gpt2.next_token_loss(p, np.arange(65)[None] % 7, heads, "float32"))
    assert float(loss(params)) < 0.2 * plain[1]


def test_a_text_that_is_too_short_is_refused(folder):
    (folder / "text.txt").write_text("one two three")
    with pytest.raises(ValueError, match=r"--context must be at most 2 .* 3 tokens, got 1024"):
        gpt2.main([str(folder / "text.txt"), "--model", str(folder)])


@pytest.mark.slow
def test_the_hubs_weights_know_english_with_and_without_accelerate():
    try:
        params, heads, tokenizer = gpt2.load("distilbert/distilgpt2")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        if IN_CI:
            raise
        pytest.skip("huggingface.co cannot be reached")
    days = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
    tokens = np.array([tokenizer.encode(days * 3).ids])

    def loss(params, dtype="float32"):
        return gpt2.next_token_loss(params, tokens, heads, dtype)

    plain = float(jax.jit(loss)(params))
    assert plain < 2  # Guessing gives 10.8.
    assert float(jax.jit(jaxops.accelerate(loss))(params)) == pytest.approx(plain, abs=1e-4)
