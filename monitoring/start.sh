#!/bin/sh
# Start a Prometheus that follows every job which leaves its address in RUNS/targets.
#
#   monitoring/start.sh [RUNS [ADDRESS]]      by default: runs 127.0.0.1:9090
set -eu

runs=${1:-runs}
address=${2:-127.0.0.1:9090}
here=$(dirname "$0")

if ! command -v prometheus >/dev/null; then
    echo "Error: prometheus is not on PATH. Install it, for instance with 'apt-get install prometheus'." >&2
    exit 1
fi

mkdir -p "$runs/targets" "$runs/prometheus"
cp "$here/prometheus.yml" "$here/alerts.yml" "$runs/prometheus/"
echo "Prometheus is at http://$address and follows the jobs in $runs/targets. Ctrl-C stops it."
exec prometheus --config.file="$runs/prometheus/prometheus.yml" --storage.tsdb.path="$runs/prometheus/data" \
    --web.listen-address="$address" --log.level=warn
