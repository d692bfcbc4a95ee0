"""Measures the error of our transformer stack on trained weights, and the error of transformers in half precision.

A Llama-style language model reads one text: half as a prompt, and half token by token through the KV cache. Each row
compares its logits with those of transformers in fp32 on the CPU. With TRITON_INTERPRET=1, in the Triton environment,
our half-precision row runs the Triton kernels themselves. The int8 row would then take hours, so it is left out.
"""

import json
import os
from dataclasses import replace

import click

from npu_tts.platform.host import hide_unusable_torch_npu

hide_unusable_torch_npu()

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import Tensor  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel  # noqa: E402

from npu_tts.engine.device import open_target  # noqa: E402
from npu_tts.graph import Buckets  # noqa: E402
from npu_tts.layers.kv_cache import PagedCache  # noqa: E402
from npu_tts.layers.transformer import Rotary, Stack, StackShape  # noqa: E402
from npu_tts.ops import Target  # noqa: E402
from npu_tts.ops.contract import dtype_name  # noqa: E402
from npu_tts.ops.triton.runners import Triton  # noqa: E402
from npu_tts.options import Options  # noqa: E402

LENGTH = 256
TEXT = (
    "The ferry left the harbour a little after six, while the town was still asleep. A cold wind came off the water, "
    "and the few passengers stayed inside, close to the heater, drinking coffee from paper cups. The captain had made "
    "this crossing for thirty years. He knew where the sandbanks lay, how the current turned at the lighthouse, and "
    "which clouds meant rain before noon. Halfway across, the engine began to knock. He slowed the boat, sent his "
    "nephew below with a lamp, and told the passengers that there would be a short delay. Nobody seemed to mind. One "
    "woman took out a book, and two children counted the gulls that had settled on the rail. Twenty minutes later the "
    "boy came up with black hands and a broken belt, which he had replaced with the spare. They reached the island at "
    "half past eight, just as the baker was opening his shop, and the smell of warm bread met them on the pier."
)


def _shape(model: PreTrainedModel) -> StackShape:
    c = model.config
    rope = getattr(c, "rope_parameters", None) or {"rope_theta": c.rope_theta, **(c.rope_scaling or {})}
    if c.model_type != "llama" or rope.get("rope_type", "default") != "default" or c.attention_bias:
        raise click.UsageError("MODEL must be a Llama with plain RoPE and no biases.")
    heads = c.num_attention_heads, c.num_key_value_heads, c.head_dim
    return StackShape(
        c.num_hidden_layers, c.hidden_size, c.intermediate_size, *heads, c.rms_norm_eps, rope["rope_theta"]
    )


def our_logits(model: PreTrainedModel, ids: Tensor, target: Target) -> Tensor:
    shape, weights = _shape(model), model.state_dict()
    stack = Stack(target, shape, weights.__getitem__, "model.", "language model", reread=True)
    cache, rotary = PagedCache(target, shape, Buckets.plan(1, LENGTH, 1, 0)), Rotary(target, shape, LENGTH)
    x, slot = target.put(F.embedding(ids, weights["model.embed_tokens.weight"])), target.put(torch.tensor([0]))
    prompt, states = len(ids) // 2, []
    for span in (slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, len(ids)))):
        positions = target.put(torch.arange(len(ids))[None, span])
        states.append(stack(x[None, span], rotary(positions), cache.layers, cache.view(slot, positions, LENGTH)))
    return F.linear(torch.cat(states, 1)[0], target.put(weights["lm_head.weight"])).cpu()


def errors(logits: Tensor, exact: Tensor, ids: Tensor) -> dict[str, float]:
    ours, theirs = logits.double().log_softmax(1), exact.double().log_softmax(1)
    return {
        "logit_error": ((logits.double() - exact).norm() / exact.double().norm()).item(),
        "kl": F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
        "same_top_token": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
        "perplexity": F.nll_loss(ours[:-1], ids[1:]).exp().item(),
    }


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--device", help="[default: the first of npu, cuda and cpu]")
@click.option("--dtype", default="bfloat16", type=click.Choice(["bfloat16", "float16"]), show_default=True)
@click.option("--tokens", default=LENGTH, type=click.IntRange(4, LENGTH), help="[default: the whole text]")
@torch.inference_mode()
def main(model: str, device: str | None, dtype: str, tokens: int) -> None:
    ids = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids[0, :tokens]
    half = open_target(Options.of(device=device, dtype=dtype))
    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    targets = [half, replace(half, int8=True, choices=[])]
    if os.environ.get("TRITON_INTERPRET") == "1":
        targets = [Target(torch.device("cpu"), half.dtype, "cuda", triton=Triton(torch.device("cpu"), programs=1))]
    want = exact(ids[None]).logits[0]

    def report(name: str, logits: Tensor, target: Target | None = None) -> None:
        chosen = sorted({f"{c.operator}: {c.implementation}" for c in target.choices}) if target else []
        click.echo(json.dumps({"run": name, "tokens": len(ids), **errors(logits, want, ids), "forms": chosen}))

    report("transformers float32", want)
    report(f"transformers {dtype}", AutoModelForCausalLM.from_pretrained(model, dtype=half.dtype)(ids[None]).logits[0])
    for target in (open_target(Options(device="cpu", dtype="float32")), *targets):
        report(f"ours {dtype_name(target.dtype)}{' int8' * target.int8}", our_logits(exact, ids, target), target)


if __name__ == "__main__":
    main()
