# docker compose up                 one broker, Jaeger, and the example agents on SQLite
# docker compose up cluster-agents  three brokers, Jaeger, and three replicas on PostgreSQL
name: fiamme

x-checks: &checks
  interval: 5s
  timeout: 5s
  retries: 12

x-nats: &nats
  image: nats:2.15.1-alpine
  restart: unless-stopped
  healthcheck:
    <<: *checks
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

x-cluster-node: &cluster-node
  <<: *nats
  profiles: [cluster]
  command: [-c, /deploy/nats-cluster.conf]

x-agents: &agents
  build: .
  restart: unless-stopped
  init: true
  stop_grace_period: 40s # longer than the 30 s that running handlers get to finish
  healthcheck:
    <<: *checks
    test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:9464/readyz')"]
    retries: 3
    start_period: 30s

x-tracing: &tracing
  OTEL_SERVICE_NAME: night-shift
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces # Jaeger takes no metrics

services:
  jaeger:
    image: jaegertracing/all-in-one:1.76.0
    restart: unless-stopped
    environment:
      SPAN_STORAGE_TYPE: badger
      BADGER_EPHEMERAL: "false"
      # /tmp is where the image's unprivileged user can write to a new volume.
      BADGER_DIRECTORY_KEY: /tmp/badger/keys
      BADGER_DIRECTORY_VALUE: /tmp/badger/values
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    volumes: ["jaeger:/tmp"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:14269/"]

  nats:
    <<: *nats
    command: [-c, /deploy/nats.conf]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["./deploy:/deploy:ro", "nats:/data"]

  agents:
    <<: *agents
    environment:
      <<: *tracing
      FIAMME_URL: nats://nats:4222
    volumes: ["./deploy/fiamme.toml:/app/fiamme.toml:ro", "ledger:/app/.fiamme"]
    depends_on:
      nats: { condition: service_healthy }
      jaeger: { condition: service_started }

  nats-1:
    <<: *cluster-node
    environment: { SERVER_NAME: nats-1 }
    ports: ["127.0.0.1:4223:4222"]
    volumes: ["./deploy:/deploy:ro", "nats-1:/data"]

  nats-2:
    <<: *cluster-node
    environment: { SERVER_NAME: nats-2 }
    ports: ["127.0.0.1:4224:4222"]
    volumes: ["./deploy:/deploy:ro", "nats-2:/data"]

  nats-3:
    <<: *cluster-node
    environment: { SERVER_NAME: nats-3 }
    ports: ["127.0.0.1:4225:4222"]
    volumes: ["./deploy:/deploy:ro", "nats-3:/data"]

  postgres:
    image: postgres:17.6-alpine
    profiles: [cluster]
    restart: unless-stopped
    environment:
      POSTGRES_USER: fiamme
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-fiamme}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, fiamme]

  cluster-agents:
    <<: *agents
    profiles: [cluster]
    deploy: { replicas: 3 }
    environment:
      <<: *tracing
      FIAMME_URL: nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222
      FIAMME_LEDGER: postgresql://fiamme@postgres/fiamme
      PGPASSWORD: ${POSTGRES_PASSWORD:-fiamme}
    volumes: ["./deploy/fiamme-cluster.toml:/app/fiamme.toml:ro"]
    depends_on:
      nats-1: { condition: service_healthy }
      nats-2: { condition: service_healthy }
      nats-3: { condition: service_healthy }
      postgres: { condition: service_healthy }
      jaeger: { condition: service_started }

volumes:
  jaeger:
  ledger:
  nats:
  nats-1:
  nats-2:
  nats-3:
  postgres:
