"""transformers' speech models, with random weights and tiny widths. With `deep`, they have the released depth."""

import torch
import transformers

from tests.porting.parts import sample, shaken

IDS = torch.arange(4, 18).view(2, 7)
PADDED = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])


def _built(kind, config):
    torch.manual_seed(0)
    return shaken(kind(config))


def speecht5(deep=False):
    sizes = {"hidden_size": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "speaker_embedding_dim": 8}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "speech_decoder_postnet_units": 8}
    depth = {} if deep else {"encoder_layers": 1, "decoder_layers": 2}
    return _built(transformers.SpeechT5ForTextToSpeech, transformers.SpeechT5Config(**sizes, **depth))


def spectrogram(model, steps=3, rows=2, **options):
    ids, mask, voices = (x[:rows].to(model.device) for x in (IDS, PADDED, sample(2, 8).to(model.dtype)))
    torch.manual_seed(0)  # the prenet's dropout stays on in eval mode
    ratio = (steps + 0.5) * model.config.reduction_factor / ids.shape[1]
    return model.generate_speech(ids, voices, attention_mask=mask, minlenratio=ratio, maxlenratio=ratio, **options)


def vits(deep=False):
    sizes = {"hidden_size": 32, "ffn_dim": 16, "flow_size": 8, "upsample_initial_channel": 16}
    depth = {} if deep else {"num_hidden_layers": 2, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    quiet = {"noise_scale": 0.0, "noise_scale_duration": 0.0}
    return _built(transformers.VitsModel, transformers.VitsConfig(**sizes, **depth, **quiet))


def waveform(model, rows=2):
    return model(IDS[:rows].to(model.device), PADDED[:rows].to(model.device)).waveform


def bark(deep=False, fine=False):
    sizes = {"hidden_size": 64, "num_heads": 2, "block_size": 32, "input_vocab_size": 99, "output_vocab_size": 99}
    sizes |= {"num_layers": 12 if deep else 2}
    if fine:
        return _built(transformers.BarkFineModel, transformers.BarkFineConfig(**sizes))
    model = _built(transformers.BarkCausalModel, transformers.BarkSemanticConfig(**sizes))
    for block in model.layers:  # as released. transformers 4.57 fails to initialise a model with `bias=False`
        block.layernorm_1.bias = block.layernorm_2.bias = None
    return model


def bark_logits(model, steps=3, mask=PADDED, **options):
    """Of a prompt and of each step after it. The tokens are forced."""
    ids, mask = IDS[: len(mask)].to(model.device), mask.to(model.device)
    cache, logits = transformers.DynamicCache(), []
    for _ in range(steps):
        logits.append(model(ids, past_key_values=cache, attention_mask=mask, use_cache=True, **options).logits)
        ids, mask = ids[:, -1:] + 1, torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    return torch.cat(logits, 1)


def fine_logits(model):
    return model(2, IDS[..., None].expand(-1, -1, 8).to(model.device)).logits
