# The daemon, and a client under another user that attaches to it (see docs/reference/deploy.md).
#   TORCH_INDEX=... docker compose -f docker/compose.yaml up
name: streamer

x-confined: &confined
  image: streamer:host
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]

services:
  streamer:
    <<: *confined
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [serve, --preload, "model=hf://HuggingFaceTB/SmolLM2-135M-Instruct"]
    environment:
      STREAMER_HOST: 0.0.0.0
      STREAMER_TOKEN_FILE: /run/secrets/token
      STREAMER_ALLOW: hf://HuggingFaceTB
      STREAMER_CACHE_DIR: /var/cache/streamer
      STREAMER_CACHE_SIZE: 20Gi
    ports: ["127.0.0.1:8470:8470"]
    volumes:
      - socket:/run/streamer
      - cache:/var/cache/streamer
    mem_limit: 4g
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8470/readyz", timeout=2)
      interval: 5s
      start_period: 10m

  client:
    <<: *confined
    user: "10002:10002"
    depends_on:
      streamer: {condition: service_healthy}
    entrypoint:
      - python3
      - -c
      - import streamer; print(len(streamer.Client().attach("model")), "tensors attached")
    environment:
      STREAMER_URL: http://streamer:8470
      STREAMER_TOKEN_FILE: /run/secrets/token
    volumes:
      - socket:/run/streamer

volumes:
  socket:
  cache:

secrets:
  token:
    file: secrets/token
