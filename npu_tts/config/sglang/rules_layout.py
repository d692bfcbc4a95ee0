"""Rules for how stages are spread over processes and devices."""

from npu_tts.config.document import shown
from npu_tts.config.findings import Findings, error
from npu_tts.config.sglang import models
from npu_tts.config.sglang.effective import RULES, SglangConfig
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.memory import FRACTION


@RULES("sglang_omni/config/schema.py, StageConfig")
def tensor_parallel(cfg: SglangConfig) -> Findings:
    for name, stage in cfg.stages.items():
        ranks, devices = stage["tp_size"], cfg.devices(name)
        if ranks > 1 and cfg.model is models.DOTS:
            yield error(stage, "tp_size", f"dots.tts supports only tp_size 1, {REFUSED}.", "Use replicas instead.")
        elif (devices or ranks > 1) and not len(devices) == len(set(devices)) == ranks:
            message = f"gpu is {shown(stage['gpu'])} and tp_size is {ranks} on {name}, {REFUSED}."
            yield error(stage, "gpu", message, "List one different device for each rank.")
        elif ranks > 1 and len(cfg.processes[stage["process"] or name]) > 1:
            message = f"{name} has a tp_size of {ranks} and shares its process, {REFUSED}."
            yield error(stage, "tp_size", message, f"Set process: {name} on it.")


@RULES("sglang_omni/config/topology.py")
def process_layout(cfg: SglangConfig) -> Findings:
    for name, stage in cfg.stages.items():
        if not stage["process"] and stage["tp_size"] == 1:
            yield error(stage, "process", f"{name} has no process, {REFUSED}.", "Name one, or remove the key.")
    for process, names in cfg.processes.items():
        placed = [name for name in names if cfg.devices(name)]
        spread = len({cfg.devices(name)[0] for name in placed}) > 1
        if spread and not cfg.replicas(process).get("replica_devices"):
            moved = next((name for name in placed if cfg.wrote(name, "gpu")), placed[0])
            message = f"gpu differs among {', '.join(placed)}, which share the process {process}, {REFUSED}."
            yield error(cfg.stages[moved], "gpu", message, f"Give {moved} a process of its own, or move them all.")
    together = cfg.pipeline.together
    if len({cfg.stages[name]["process"] for name in together}) > 1:
        moved = next(name for name in together if cfg.stages[name]["process"] != "pipeline")
        message = f"process separates {' from '.join(together)}, {REFUSED}."
        yield error(cfg.stages[moved], "process", message, "Give both the same process.")
    first = cfg.stages["preprocessing"]
    shares_process = len(cfg.processes[first["process"] or "preprocessing"]) > 1
    if cfg.model is models.S2_PRO and cfg.devices("preprocessing") and shares_process:
        message = f"S2-Pro's preprocessing is on a card and shares its process, {REFUSED}."
        yield error(first, "process", message, "Give it a process of its own, or gpu: null.")


@RULES("sglang_omni/config/topology.py, resolve_replica_devices")
def replicas(cfg: SglangConfig) -> Findings:
    processes = cfg.top.section("processes")
    for process, policy in processes.items():
        if process not in cfg.processes:
            fix = f"Use one of: {', '.join(cfg.processes)}."
            yield error(processes, process, f"No stage is in the process {process}, {REFUSED}.", fix)
            continue
        names, count = cfg.processes[process], policy.get("num_replicas", 1)
        ranks = max(cfg.stages[name]["tp_size"] if cfg.devices(name) else 0 for name in names)
        given = policy.get("replica_devices") or []
        if len(given) != count * ranks and (given or count > 1):
            message = f"replica_devices has {len(given)} devices and {process} needs {count * ranks}, {REFUSED}."
            yield error(policy, "replica_devices", message, "List one for each rank of each replica on a card.")
        elif given and any(len(set(given[at : at + ranks])) < ranks for at in range(0, len(given), ranks)):
            message = f"replica_devices puts two ranks of one replica on one device, {REFUSED}."
            yield error(policy, "replica_devices", message, "Give each rank its own.")


@RULES("sglang_omni/config/topology.py, validate_gpu_process_colocation")
def undeclared_share(cfg: SglangConfig) -> Findings:
    demanded = cfg.top.section("placement").get("require_memory_fraction_for_colocation", True)
    for instances in cfg.by_device.values():
        processes = {instance.process for instance in instances}
        replicated = any(cfg.replicas(name.rpartition("@")[0]).get("replica_devices") for name in processes)
        for instance in instances if len(processes) > 1 and (demanded or replicated) else ():
            stage = cfg.stages[instance.stage]
            if not stage[FRACTION] and not stage.get("total_reserve_bytes"):
                message = f"{instance.stage} has no {FRACTION} on a device that several processes share, {REFUSED}."
                yield error(stage, FRACTION, message, f"Give it {FRACTION} or total_reserve_bytes.")


@RULES("sglang_omni/pipeline/replicas.py, validate_device_assignment")
def missing_device(cfg: SglangConfig) -> Findings:
    present = len(cfg.hardware.free_gib)
    for device, instances in cfg.by_device.items():
        if present and device >= present:
            policy = cfg.replicas(instances[0].process.rpartition("@")[0])
            replicated = bool(policy.get("replica_devices"))
            section, key = (policy, "replica_devices") if replicated else (cfg.stages[instances[0].stage], "gpu")
            message = f"{key} names device {device}, which this host lacks, so the stage fails at start."
            yield error(section, key, message, f"Use devices from 0 to {present - 1}.")
