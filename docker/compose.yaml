# Trains across two containers that reach each other only over a network of their own:
#
#   docker compose -f docker/compose.yaml run --build --rm first
#   docker compose -f docker/compose.yaml down --volumes
name: tessera

x-host: &host
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  shm_size: 1gb # The ranks of one host exchange through shared memory.
  volumes:
    - keys:/home/tessera/keys

services:
  keys:
    <<: *host
    command: [cluster, keys]
  second:
    <<: *host
    hostname: second
    command: [cluster, serve]
    healthcheck:
      test: [CMD, cluster, ssh, second, "true"]
      interval: 2s
    depends_on:
      keys: { condition: service_completed_successfully }
  first:
    <<: *host
    hostname: first
    entrypoint: [cluster, launch, "first,second"]
    command: [train_gpt, --mesh, dp=2]
    depends_on:
      second: { condition: service_healthy }

networks:
  default:
    internal: true

volumes:
  keys:
