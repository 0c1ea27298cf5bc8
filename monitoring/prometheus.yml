# start.sh and compose.yml both put this file in RUNS/prometheus/, beside the RUNS/targets/ that jobs write to.
global:
  # Keep this well under `monitoring.linger`, the time that a job waits for its last scrape.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ltc-scale
    file_sd_configs:
      - files: ["../targets/*.json"]
        # A network file system gives no notice of another node's writes.
        refresh_interval: 10s
