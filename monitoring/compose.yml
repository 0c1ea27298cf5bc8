# Prometheus on 127.0.0.1:9090 and Grafana on 127.0.0.1:3000:
#
#   mkdir -p runs/targets && docker compose -f monitoring/compose.yml up
#
# Both use the host's network, since a job serves its metrics on loopback by default.
name: ltc-scale

services:
  prometheus:
    image: prom/prometheus:v2.42.0
    network_mode: host
    command:
      - --config.file=/runs/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/runs/prometheus/prometheus.yml:ro
      - ./alerts.yml:/runs/prometheus/alerts.yml:ro
      # A volume of Docker's own, since the database needs a local disk and a cluster shares RUNS.
      - prometheus:/prometheus
      - type: bind
        source: ${RUNS:-../runs}/targets
        target: /runs/targets
        read_only: true
        # Docker would make the folder root's, and jobs could not write to it.
        bind: {create_host_path: false}

  grafana:
    image: grafana/grafana:10.1.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/ltc-scale.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/dashboards:ro

volumes:
  prometheus:
