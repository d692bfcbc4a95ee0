"""The graphed decode loop, with transformers as the oracle."""

import functools
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import npu_tts
from npu_tts import InputError, SynthesisError
from tests.support import dry_run, trained_weights

VOCABULARY, WIDTH, STOP = 4300, 128, 7
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama": ("llama", {}),
    "llama 3": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "tie_word_embeddings": True}),
    "llama, biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2}),
    "llama, linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen2, yarn": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
    "qwen3": ("qwen3", {"head_dim": 128}),
}
SIZES = {"hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": STOP, "max_position_embeddings": 256}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives transformers' model with no constant tensor, and its folder. Qwen3's is in several files."""

    @functools.cache
    def make(name="qwen2"):
        kind, settings = VARIANTS[name]
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings)).eval()
        for key, tensor in model.state_dict().items():
            tensor.normal_(float("norm" in key), 0.2 if tensor.dim() == 1 else 0.15)
        folder = tmp_path_factory.mktemp("language")
        model.save_pretrained(folder, max_shard_size="1MB" if kind == "qwen3" else "1GB")
        return model, folder

    return make


@pytest.fixture(scope="module")
def ours(made):
    return load(made()[1])


def load(folder, **options):
    return npu_tts.load_language_model(folder, **{"device": "cpu", "batch_size": 3, "max_length": 512} | options)


def prompt(length, seed=0):
    return torch.randint(STOP + 1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed))


def theirs(model, ids, count=24, **settings):
    tokens = model.generate(ids[None], max_new_tokens=count, do_sample=False, pad_token_id=0, **settings)
    return tokens[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.heavy
def test_greedy_tokens_are_those_of_transformers(made, name):
    """More prompts than slots. One takes two chunks, and one grows into the next length bucket."""
    model, folder = made(name)
    prompts = [prompt(length, length) for length in (1, 300, 245, 30)]
    want = [theirs(model, each) for each in prompts]
    assert len(set(want[1])) > 12
    assert [done.tokens for done in load(folder).generate_many(prompts, max_new_tokens=24)] == want


@pytest.mark.heavy
def test_trained_weights_give_the_same_64_tokens():
    folder = trained_weights()
    chat = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    ids = torch.tensor(ids["input_ids"])
    want = theirs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids, 64)
    assert len(want) == 64
    assert load(folder, batch_size=1, max_length=256).generate(ids, max_new_tokens=64).tokens == want


def test_embeddings_serve_as_a_prompt(made, ours):
    model, _ = made()
    mixed = torch.cat([ours.embed(prompt(5)), 0.15 * torch.randn(9, WIDTH)])[None]
    want = model.generate(inputs_embeds=mixed, max_new_tokens=16, do_sample=False, pad_token_id=0)[0].tolist()
    assert ours.generate(mixed, max_new_tokens=16).tokens == want


def test_the_penalty_counts_the_prompt(made, ours):
    model, start = made()[0], prompt(2000).unique()[:400]
    want = theirs(model, start, 60, repetition_penalty=3.0)
    assert want != theirs(model, start, 60)
    assert ours.generate(start, max_new_tokens=60, repetition_penalty=3.0).tokens == want


def test_it_stops_at_a_stop_token_unless_that_is_too_early(made):
    model, folder = made()
    free = theirs(model, prompt(6))
    stopping = load(folder, stop_tokens=[free[10]])
    assert stopping.generate(prompt(6), seed=1) == npu_tts.Completion(free[:11], "stop", 1)
    assert stopping.generate(prompt(6), min_new_tokens=10).tokens == free[:11]
    later = stopping.generate(prompt(6), min_new_tokens=11, max_new_tokens=24)
    assert (later.tokens, later.finish) == (
        theirs(model, prompt(6), eos_token_id=free[10], min_new_tokens=11),
        "length",
    )


def test_allowed_tokens_keep_their_ids(made):
    model, folder = made()
    allowed, settings = [*range(4000, 4030), STOP], {"repetition_penalty": 2.0, "min_new_tokens": 24}
    start = torch.tensor([20, 4001, 4002, 4020])
    want = theirs(model, start, prefix_allowed_tokens_fn=lambda *_: allowed, **settings)
    assert load(folder, allowed_tokens=range(4000, 4030)).generate(start, max_new_tokens=24, **settings).tokens == want


@torch.no_grad()
def test_a_head_of_its_own(made):
    """As CosyVoice 2 has."""
    model, folder = made()
    head, feedback, x = torch.nn.Linear(WIDTH, 50), torch.nn.Embedding(50, WIDTH), torch.randn(7, WIDTH)
    head.bias.normal_()
    got = load(folder, head=head, feedback=feedback).generate(x, max_new_tokens=12).tokens
    states = model.model(inputs_embeds=torch.cat([x, feedback(torch.tensor(got))])[None]).last_hidden_state
    assert got == head(states[0, 6:-1]).argmax(1).tolist()


def test_a_seed_gives_the_same_tokens_alone_streamed_batched_and_among_threads(ours):
    settings = {"max_new_tokens": 20, "temperature": 2.0, "top_p": 0.9, "seed": 5}
    prompts = [prompt(4 + n, n) for n in range(5)]
    alone = [ours.generate(each, **settings).tokens for each in prompts]
    assert alone[0] != ours.generate(prompts[0], **settings | {"seed": 6}).tokens
    assert [done.tokens for done in ours.generate_many(prompts, **settings)] == alone
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(lambda each: list(ours.stream(each, **settings)), prompts)) == alone


def test_a_stream_gives_its_first_token_at_once_and_frees_its_slot(made):
    single = load(made()[1], batch_size=1)
    stream = single.stream(prompt(3))
    next(stream)
    (job,) = single.loop._running.values()
    assert job.frames == 1
    stream.close()
    single.generate(prompt(3), max_new_tokens=2)
    assert job.frames == 1


def test_the_last_position_of_a_slot_is_used_beside_a_longer_job(made, ours):
    model, full, short = made()[0], prompt(510), prompt(4)
    done = ours.generate_many([full, short], min_new_tokens=20)
    assert [each.tokens[:20] for each in done] == [theirs(model, full, 2), theirs(model, short, 20, min_new_tokens=20)]


def test_nan_fails_one_prompt_and_spoils_no_slot(made, tmp_path):
    model, folder = made()
    weights = load_file(shutil.copytree(folder, tmp_path / "m") / "model.safetensors")
    weights["model.embed_tokens.weight"][3] = torch.nan
    save_file(weights, tmp_path / "m/model.safetensors")
    poisoned = load(tmp_path / "m", batch_size=1)
    with pytest.raises(SynthesisError, match="NaN"):
        poisoned.generate([9] * 100 + [3])
    assert poisoned.generate(prompt(4), max_new_tokens=24).tokens == theirs(model, prompt(4))


@pytest.mark.parametrize(
    ("given", "settings", "cause"),
    [
        ("Hello", {}, "Tokenize"),
        ([], {}, "empty"),
        ([1, VOCABULARY], {}, f"the id {VOCABULARY}"),
        ([-1], {}, "the id -1"),
        ([[1, 2], [3, 4]], {}, "list of token ids"),
        (torch.zeros(3, 5), {}, r"\(positions, 128\)"),
        (torch.full((3, WIDTH), torch.inf), {}, "NaN or infinity"),
        ([1] * 512, {}, "A slot holds 512"),
        ([1] * 500, {"max_new_tokens": 13}, "500 and 13 more"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"do_sample": True}, "no setting do_sample"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_a_bad_request_names_its_cause(ours, given, settings, cause):
    with pytest.raises(InputError, match=cause):
        ours.stream(given, **settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma' is none of: llama, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {}}, "quantised"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"use_sliding_window": True, "sliding_window": 300, "layer_types": ["sliding_attention"] * 2}, "slides"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_theta": None}, "rope_theta is None"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused(made, tmp_path, change, cause):
    config = shutil.copytree(made()[1], tmp_path / "m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load(config.parent)


def test_a_config_of_transformers_5_reads_the_same(made, tmp_path):
    model, folder = made("llama 3")
    path = shutil.copytree(folder, tmp_path / "m") / "config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    path.write_text("\ufeff" + json.dumps(config))
    assert load(path.parent).generate(prompt(200), max_new_tokens=24).tokens == theirs(model, prompt(200))


ON_THE_NPU = """
import json, sys, npu_tts
from npu_tts.dryrun import counting
folders, prompts, short, long, options = json.loads(sys.argv[1])
for folder in folders:
    model, runs = npu_tts.load_language_model(folder, batch_size=len(prompts), max_length=256, **options), []
    for count in (short, long):
        with counting() as counts:
            done = model.generate_many(prompts, max_new_tokens=count, min_new_tokens=count)
        runs.append(counts)
    keys = "host_launches", "replays", "syncs", "device_kernels", "cpu_fallbacks"
    cost = [(runs[1][key] - runs[0][key]) / (long - short) for key in keys]
    print(json.dumps([cost, [each.tokens for each in done], model.loop.describe()]))
"""


def on_the_npu(tmp_path, folders, prompts, counts, chip="910B3", **options):
    """For each model: the cost of a token, the tokens, and the start-up table."""
    given = json.dumps([[*map(str, folders)], [each.tolist() for each in prompts], *counts, options])
    done, report = dry_run(tmp_path, sys.executable, "-c", ON_THE_NPU, given, chip=chip)
    assert {finding["kind"] for finding in report["findings"]} <= {"blocking_call"}
    return [json.loads(line) for line in done.stdout.splitlines()[-len(folders) :]]


@pytest.mark.dryrun
@pytest.mark.slow
def test_a_token_of_the_trained_model_is_one_replay(tmp_path):
    [(cost, _, _)] = on_the_npu(tmp_path, [trained_weights()], [prompt(5)], (1, 9))
    assert cost == [2.125, 1, 0.125, 257, 0]


@pytest.mark.dryrun
def test_replays_give_the_tokens_of_transformers_and_pass_the_self_check(made, tmp_path):
    (model, folder), prompts = made(), [prompt(5), prompt(70, 1)]
    [(cost, tokens, described)] = on_the_npu(tmp_path, [folder], prompts, (8, 24), dtype="float32", self_check=True)
    assert tokens == [theirs(model, each, min_new_tokens=24) for each in prompts]
    assert cost[:3] == [2.125, 1, 0.125]
    assert "self-check        passed" in described


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B3", "A3", "310P"])
def test_every_fast_path_of_each_chip_passes_the_self_check(made, tmp_path, chip):
    folders = [made(name)[1] for name in ("llama, biased", "qwen2", "qwen3")]
    results = on_the_npu(tmp_path, folders, [prompt(5)] * 2, (8, 16), chip, self_check=True)
    assert [cost[:3] for cost, _, _ in results] == [[2.125, 1, 0.125]] * 3
    assert all("self-check        passed" in described for _, _, described in results)
