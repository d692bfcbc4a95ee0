"""Speech models from transformers, each against the CPU. All but the first two have random weights."""

import json
import sys

import torch
import transformers as hub
from values import noise, outcome, tokens

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


def smollm2(d):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hub.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = hub.AutoModelForCausalLM.from_pretrained(name, device_map=d)
    prompts = tokenizer(["The capital of France is", "Hello"], padding=True, return_tensors="pt").to(d)
    sampling = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "suppress_tokens": range(99)}
    return model.generate(**prompts, max_new_tokens=3), model.generate(**prompts, max_new_tokens=3, **sampling)


def whisper(d):
    model = hub.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(d)
    features = hub.WhisperFeatureExtractor()(torch.randn(8000), 16000, return_tensors="pt", device=d).input_features
    return model.generate(features.to(d), max_new_tokens=6, num_beams=2)


def gpt2(d):
    """The backbone of IndexTTS, which samples in beams."""
    model = hub.GPT2LMHeadModel(hub.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, eos_token_id=1))
    options = {"num_beams": 3, "do_sample": True, "top_p": 0.8, "repetition_penalty": 10.0, "max_new_tokens": 6}
    return model.to(d).eval().generate(tokens(d, 5)[None], pad_token_id=0, **options)


def vits(d):
    """The decoder of GPT-SoVITS is one. Its durations come through boolean indexing, and from noise."""
    sizes = {"ffn_dim": 16, "flow_size": 8, "upsample_initial_channel": 16, "prior_encoder_num_flows": 1}
    model = hub.VitsModel(hub.VitsConfig(**SMALL, **sizes, resblock_kernel_sizes=[3], upsample_rates=[2, 2, 2, 2]))
    return model.to(d).eval()(tokens(d, 6)[None]).waveform


def speecht5(d):
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = hub.SpeechT5ForTextToSpeech(hub.SpeechT5Config(hidden_size=16, **layers)).to(d).eval()
    return model.generate_speech(tokens(d, 6)[None], noise(d, 1, 512), minlenratio=2, maxlenratio=2)


def encodec(d):
    model = hub.EncodecModel(hub.EncodecConfig(num_filters=2, hidden_size=8, codebook_size=16)).to(d).eval()
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_(std=0.1)
    return tuple(model(noise(d, 1, 1, 1000)).values())


def dac(d):
    config = hub.DacConfig(encoder_hidden_size=2, decoder_hidden_size=16, n_codebooks=2, codebook_size=16)
    output = hub.DacModel(config).to(d).eval()(noise(d, 1, 1, 1024))
    return output.audio_codes, output.audio_values * 100


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
