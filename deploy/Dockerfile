# Build it in the root of a clone: docker build -f deploy/Dockerfile -t npu-tts .
# For an A3, add --build-arg CHIP_SUFFIX=-a3. For a 310P, add --build-arg CHIP_SUFFIX=-310p.
ARG ASCEND_IMAGE=quay.io/ascend/vllm-ascend
ARG ASCEND_VERSION=0.30.0rc2
ARG CHIP_SUFFIX=""
FROM ${ASCEND_IMAGE}:v${ASCEND_VERSION}${CHIP_SUFFIX}

SHELL ["/bin/bash", "-o", "pipefail", "-c"]

# These packages were built for the image's CANN. If anything needs another version of one, the build must fail.
RUN python3 -m pip list --format=freeze \
    | grep -iE '^(torch[a-z_-]*|triton[a-z_-]*|transformers|vllm[a-z_-]*)==' > /opt/image-pins.txt

# The wheel of vLLM-Omni depends on CUDA packages, so it is built from its source.
ARG OMNI_REPOSITORY=https://github.com/vllm-project/vllm-omni.git
ARG OMNI_VERSION=0.30.0
RUN VLLM_OMNI_TARGET_DEVICE=npu python3 -m pip install --no-cache-dir --constraint /opt/image-pins.txt \
    "vllm-omni @ git+${OMNI_REPOSITORY}@v${OMNI_VERSION}"

# Extras are written with their brackets: --build-arg EXTRAS='[normalize,piper]'
ARG EXTRAS="[normalize]"
COPY pyproject.toml setup.py README.md LICENSE /opt/npu-tts/
COPY stage_configs /opt/npu-tts/stage_configs
COPY npu_tts /opt/npu-tts/npu_tts
RUN python3 -m pip install --no-cache-dir --constraint /opt/image-pins.txt "/opt/npu-tts${EXTRAS}"
COPY deploy/entrypoint.sh /opt/npu-tts/

# A volume at /cache keeps the models, the self-check's verdicts and the compiled kernels.
ENV NPU_TTS_CACHE=/cache/npu-tts \
    HF_HOME=/cache/huggingface \
    MODELSCOPE_CACHE=/cache/modelscope \
    VLLM_CACHE_ROOT=/cache/vllm \
    VLLM_WORKER_MULTIPROC_METHOD=spawn \
    VLLM_NO_USAGE_STATS=1

EXPOSE 8000
ENTRYPOINT ["/opt/npu-tts/entrypoint.sh"]
CMD ["doctor"]
