"""Language models from transformers, tiny or trained."""

import torch
import transformers

from tests.porting.parts import shaken

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 64}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_TINY | settings)
    return shaken(transformers.AutoModelForCausalLM.from_config(config))


def padded_logits(model, hidden=slice(0, 3), **options):
    """Of four steps on a batch whose first row is padded. The tokens are forced, so a near tie changes nothing."""
    ids = torch.arange(3, 17).view(2, 7).to(model.device)
    mask = torch.ones_like(ids)
    mask[0, hidden] = 0
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    forced = [lambda ids, scores: scores.scatter(1, (ids[:1, -1:] + 1).expand(len(ids), 1), 1e4)]
    return torch.stack(model.generate(ids, attention_mask=mask, logits_processor=forced, **options).logits)


def trained(device="cpu"):
    """SmolLM2 in float32, and a function that returns a prompt and that number of greedy tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)("The history of speech synthesis", return_tensors="pt")
    prompt = prompt.to(device)

    def greedy(steps):
        ids = model.generate(**prompt, do_sample=False, min_new_tokens=steps, max_new_tokens=steps)
        return prompt.input_ids[0].tolist(), ids[0, prompt.input_ids.shape[1] :].tolist()

    return model, greedy
