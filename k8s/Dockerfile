# One image for Ray's nodes, the jobs and MLflow. From the repository's root:
#
#   docker build -f k8s/Dockerfile -t draftloop:cpu .
#   docker build -f k8s/Dockerfile -t draftloop:gpu --build-arg TORCH_BACKEND=cu130 .
#   docker build -f k8s/Dockerfile -t draftloop:vllm --build-arg TORCH_BACKEND=cu130 --build-arg VLLM=0.36.0 .
FROM python:3.11-slim
ARG TORCH_BACKEND=cpu

# Triton compiles its launchers with gcc, and KubeRay's own probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY draftloop draftloop
COPY configs configs
COPY pipelines pipelines
COPY training training
# SQLAlchemy 2.1 opens postgresql:// with psycopg, and postgresql+psycopg2:// with psycopg2.
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --torch-backend "$TORCH_BACKEND" \
        '.[s3,deepspeed]' boto3 'psycopg[binary]' psycopg2-binary
# vLLM pins its own torch and transformers, so it gets an environment of its own.
ARG VLLM=
COPY plugin plugin
RUN if [ -n "$VLLM" ]; then \
        uv venv /opt/vllm \
        && uv pip install --python /opt/vllm --no-cache --torch-backend "$TORCH_BACKEND" "vllm==$VLLM" ./plugin; \
    fi
COPY jobs jobs

# GKE mounts NVIDIA's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

USER 1000
# Without this file, Ray probes cloud metadata addresses.
RUN echo '{}' > /home/ray/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 AWS_EC2_METADATA_DISABLED=true \
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
