# docker compose up --wait        serves on a CPU; HEADRACE_MODEL names the model
# Any other HEADRACE_* setting, and HF_TOKEN, goes in a file called .env. See docs/deployment.md.
# The broker needs 10.7 GiB of free disk: it uses at most 75% of that, and reserves HEADRACE_STORAGE_SIZE, 8 GiB.
name: headrace

x-headrace: &headrace
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - {path: .env, required: false}
  environment:
    HEADRACE_MODEL: ${HEADRACE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    HEADRACE_NATS_URL: nats://nats:4222
    # Inside the container. The machine's own ports are under `ports`.
    HEADRACE_HOST: 0.0.0.0
    HEADRACE_PORT: "8000"
    HEADRACE_METRICS_PORT: "9090"
    XDG_CACHE_HOME: /home/headrace/.cache
    TRITON_CACHE_DIR: /home/headrace/.cache/triton
  volumes:
    - cache:/home/headrace/.cache
  depends_on:
    nats: {condition: service_healthy}

x-stage: &stage
  <<: *headrace
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9090/health"]
    interval: 5s
    timeout: 3s
    # The first start downloads the model.
    start_period: 30m

services:
  nats:
    image: nats:2.11-alpine
    command: [--jetstream, --store_dir, /data, --addr, 0.0.0.0, --port, "4222", --http_port, "8222"]
    restart: unless-stopped
    volumes:
      - streams:/data
    ports:
      - 127.0.0.1:${HEADRACE_NATS_PORT:-4222}:4222
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      timeout: 3s
      start_period: 5m

  admission:
    <<: *stage
    command: [stage, admission]

  compile:
    <<: *stage
    command: [stage, compile]

  decode:
    <<: *stage
    command: [stage, decode]
    # Tensor ranks exchange data through shared memory, of which Docker gives only 64 MB.
    shm_size: 2gb

  detokenize:
    <<: *stage
    command: [stage, detokenize]

  gateway:
    <<: *stage
    command: [stage, gateway]
    ports:
      - 127.0.0.1:${HEADRACE_PORT:-8000}:8000

  # After a change of model: docker compose run --rm init
  init:
    <<: *headrace
    command: [init]
    profiles: [tools]

  # docker compose --profile monitoring up --wait
  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    configs:
      - {source: metrics_key, target: /run/headrace.key}
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      # Whoever reaches the port may look at the board, and nobody may log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/headrace.json
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000

configs:
  # One of the gateway's keys. A gateway without keys ignores it.
  metrics_key:
    content: ${METRICS_KEY:-none}

volumes:
  cache:
  streams:
  metrics:
