# The proxy, Prometheus and Grafana, reachable from this machine only. See docs/monitoring.md.
name: compaction-proxy

services:
  proxy:
    build: ..
    environment:
      COMPACTION_PROXY_UPSTREAM: ${COMPACTION_PROXY_UPSTREAM:-https://api.openai.com/v1}
      COMPACTION_PROXY_STORE: /data/store.db
      COMPACTION_PROXY_HOST: 0.0.0.0
      # Prometheus needs the admin port beyond the container's loopback, where the page needs a token.
      COMPACTION_PROXY_ADMIN_HOST: 0.0.0.0
      COMPACTION_PROXY_ADMIN_TOKEN: ${COMPACTION_PROXY_ADMIN_TOKEN:?choose a password for the page and Grafana}
    ports: ["127.0.0.1:8700:8700", "127.0.0.1:8701:8701"]
    volumes: ["store:/data"]
    stop_grace_period: 130s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${COMPACTION_PROXY_ADMIN_TOKEN}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/compaction.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./dashboards:/etc/grafana/dashboards:ro

volumes:
  store:
  metrics:
