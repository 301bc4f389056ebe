# docker compose -f compose.yaml -f compose.shared.yaml up --wait
# Lets other Compose projects reach the broker, each with a tenant's credentials: see examples/join/compose.yaml.
# The passwords go in .env. Begin each with a letter, and use only letters and digits.
x-credentials: &credentials
  environment:
    HEADRACE_NATS_URL: nats://stage:${STAGE_PASSWORD:?put STAGE_PASSWORD in .env}@nats:4222

services:
  nats:
    # There is no monitoring port, because it would show every tenant's subjects to the whole network.
    command: [--config, /etc/nats/permissions.conf, --jetstream, --store_dir, /data, --addr, 0.0.0.0, --port, "4222"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "4222"]
    environment:
      STAGE_PASSWORD: ${STAGE_PASSWORD:?put STAGE_PASSWORD in .env}
      ALICE_PASSWORD: ${ALICE_PASSWORD:?put ALICE_PASSWORD in .env}
      BOB_PASSWORD: ${BOB_PASSWORD:?put BOB_PASSWORD in .env}
    volumes:
      - ./examples/permissions.conf:/etc/nats/permissions.conf:ro
    # Only the broker is on the shared network, because the gateway may ask for no key.
    networks:
      default:
      shared: {aliases: [headrace-nats]}
  admission: *credentials
  compile: *credentials
  decode: *credentials
  detokenize: *credentials
  gateway: *credentials
  init: *credentials

networks:
  shared: {name: headrace}
