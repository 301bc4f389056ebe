# docker compose up --wait        serves on a CPU; HEADRACE_MODEL names the model
# Any other HEADRACE_* setting, and HF_TOKEN, goes in a file called .env. See docs/deployment.md.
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

volumes:
  cache:
  streams:
