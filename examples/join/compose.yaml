# Another team's project, which publishes as the tenant alice. Start Headrace with compose.shared.yaml first.
#   ALICE_PASSWORD=... docker compose -f examples/join/compose.yaml run --rm publisher
name: another-team

services:
  publisher:
    image: python:3.11-slim
    command: [sh, -c, "pip install --quiet nats-py && python /publisher.py"]
    volumes:
      - ../publisher.py:/publisher.py:ro
    environment:
      HEADRACE_NATS_URL: nats://alice:${ALICE_PASSWORD:?ask the operator of Headrace for it}@headrace-nats:4222
      HEADRACE_TENANT: alice
      HEADRACE_NATS_INBOX_PREFIX: _INBOX.alice
    networks: [headrace]

networks:
  headrace: {external: true}
