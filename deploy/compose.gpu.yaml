# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  haltline:
    image: haltline:latest
    build:
      args:
        BASE: vllm/vllm-openai:${VLLM_TAG:-v0.36.0}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
