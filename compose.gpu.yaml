# docker compose -f compose.yaml -f compose.gpu.yaml up --wait
# Needs NVIDIA's container toolkit. Decode alone gets a GPU, and torch's CUDA build.
services:
  decode:
    image: headrace-decode-cuda
    pull_policy: build
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
    environment:
      HEADRACE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
