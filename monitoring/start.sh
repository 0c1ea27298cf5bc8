#!/bin/sh
# Start a Prometheus that follows every job which leaves its address in RUNS/targets.
#
#   monitoring/start.sh [RUNS [ADDRESS [DATABASE]]]      by default: runs 127.0.0.1:9090, and a folder in /var/tmp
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

# A cluster shares RUNS, and Prometheus's database needs a local disk. Each user and RUNS has its own.
database=${3:-/var/tmp/ltc-scale-prometheus-$(id -u)-$(realpath "$runs" | cksum | cut -d ' ' -f 1)}
(umask 077 && mkdir -p "$database")
if [ "$(stat -c %u "$database")" != "$(id -u)" ]; then
    echo "Error: $database belongs to another user. Give your own folder: $0 $runs $address FOLDER" >&2
    exit 1
fi
case $(stat -f -c %T "$database") in
nfs* | lustre | gpfs | ceph | cifs | smb* | fhgfs | panfs | afs)
    echo "Error: $database is on a network file system, which can corrupt Prometheus's database." \
        "Give a folder on a local disk: $0 $runs $address FOLDER" >&2
    exit 1
    ;;
esac

echo "Prometheus is at http://$address and follows the jobs in $runs/targets. Its data is in $database. Ctrl-C stops it."
exec prometheus --config.file="$runs/prometheus/prometheus.yml" --storage.tsdb.path="$database" \
    --web.listen-address="$address" --log.level=warn
