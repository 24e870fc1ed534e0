# Two nodes on one machine. The dashboard and the API are at http://127.0.0.1:7464.

name: ringlet

x-node: &node
  build:
    context: ../..
    dockerfile: examples/docker/Dockerfile
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  environment:
    RINGLET_KEY: ${RINGLET_KEY:?set it to a secret of 16 characters or more}
    RINGLET_NO_MDNS: "1"
    # On one machine `auto` would keep the model on one node.
    RINGLET_PLACEMENT: memory
  mem_limit: 3g
  restart: unless-stopped

services:
  a:
    <<: *node
    command: serve --name a --peer b --model ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct:q4}
    ports: ["127.0.0.1:7464:7464"]
    volumes: ["home-a:/data"]
  b:
    <<: *node
    command: serve --name b --peer a
    volumes: ["home-b:/data"]

volumes:
  home-a:
  home-b:
