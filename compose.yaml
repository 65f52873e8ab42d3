# The gateway with its console and a Redis, in front of a sample service. docs/guides/install.md says how to start them.
services:
  weir:
    build: .
    environment:
      REDIS_URL: redis://redis:6379
      WEIR_TOKEN: ${WEIR_TOKEN:?set it to the output of `openssl rand -hex 24`}
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8090:8090
    volumes:
      - ./packaging/compose:/etc/weir:ro
    read_only: true
    # The gateway takes up to 25 s to finish its requests and to send pending usage to Redis.
    stop_grace_period: 30s
    depends_on: [redis, service]

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - counts:/data

  # Put your own service here.
  service:
    image: nginx:stable-alpine

volumes:
  counts:
