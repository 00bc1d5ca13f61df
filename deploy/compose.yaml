# Haltline on a CPU, with Prometheus and Grafana. Add `-f compose.gpu.yaml` for a GPU.
name: haltline

services:
  haltline:
    image: haltline:cpu
    build:
      context: ..
      args:
        BASE: vllm/vllm-openai-cpu:${VLLM_TAG:-v0.32.0}
    command: >-
      serve ${HALTLINE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      --host 0.0.0.0
      --control /etc/haltline/control.json
      --decision-log /var/log/haltline/decisions.jsonl
      ${HALTLINE_ARGS:-}
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?choose a key for clients}
      HALTLINE_OPERATOR_KEY: ${HALTLINE_OPERATOR_KEY:?choose a key for Prometheus}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      # The folder, because a mounted file goes stale when an editor replaces it.
      - ./control:/etc/haltline:ro
      - cache:/home/haltline/.cache
      - decisions:/var/log/haltline
    shm_size: 4gb
    # Longer than the server's 30 s drain.
    stop_grace_period: 45s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [operator-key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  operator-key:
    environment: HALTLINE_OPERATOR_KEY

volumes:
  cache:
  decisions:
  prometheus:
  grafana:
