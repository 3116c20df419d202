# The demo API behind the gateway, with Redis, Prometheus and Grafana. Every port is on loopback.
services:
  api:
    build: .
    command: [demo, --api-only, --listen, "0.0.0.0:3000"]
    healthcheck: {disable: true}  # the image's check is for the gateway

  gateway:
    build: .
    environment:
      ONCEGATE_CONFIG: /etc/oncegate/oncegate.yaml
      ONCEGATE_STORE_NAMESPACE:  # fills in the blank in deploy/compose/oncegate.yaml, if you set it
      ONCEGATE_ADMIN_TOKEN: ${ONCEGATE_ADMIN_TOKEN:-}
    volumes: ["./deploy/compose:/etc/oncegate:ro"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    stop_grace_period: 80s  # longer than limits.drain
    restart: unless-stopped
    depends_on:
      api: {condition: service_started}
      redis: {condition: service_healthy}

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/oncegate.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3001:3000"]

volumes:
  redis:
