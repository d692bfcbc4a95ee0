"""Prints the estimate for one call of the reference VoxCPM2's DiT at real size, as in vLLM-Omni's pull request 7275."""

import json

import torch
from voxcpm.model.voxcpm2 import VoxCPMConfig
from voxcpm.modules.locdit import VoxCPMLocDiTV2

from npu_tts.dryrun import counting
from npu_tts.graph import Graphed
from npu_tts.models.voxcpm.releases import config_file

config = VoxCPMConfig.model_validate(config_file("VoxCPM2", "real"))
dit = config.dit_config
sizes = {"hidden_size": dit.hidden_dim, "intermediate_size": dit.ffn_dim, "num_attention_heads": dit.num_heads}
sizes |= {"num_hidden_layers": dit.num_layers, "kv_channels": dit.kv_channels, "vocab_size": 0}
with torch.device("meta"):
    model = VoxCPMLocDiTV2(config.lm_config.model_copy(update=sizes), config.feat_dim).to(torch.bfloat16)
model.to_empty(device="npu")
shapes = (2, config.feat_dim, config.patch_size), (2, 2 * dit.hidden_dim), (2,)
patch, condition, time = (torch.zeros(shape, dtype=torch.bfloat16, device="npu") for shape in shapes)
with torch.inference_mode():
    graph = Graphed(lambda: model(patch, condition, time, patch, time), [()])
    graph.fetch()  # a step calls it nine times in a row
    with counting() as replayed:
        graph.fetch()
    with counting() as eager:
        model(patch, condition, time, patch, time)
print(json.dumps({"replay_us": replayed["device_time_us"], "eager_launches": eager["host_launches"]}))
