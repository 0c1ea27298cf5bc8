#!/bin/bash
# Train on any number of nodes. Give the site's own flags to sbatch:
#
#   sbatch --nodes=4 --gpus-per-node=8 --exclusive --time=4:00:00 launch/train.sbatch CONFIG [key=value ...]
#   sbatch --array=0-5 ... launch/train.sbatch CONFIG      each domain as the target
#   sbatch ... launch/train.sbatch --check CONFIG          whether that job will work
#
# LTC_SCALE replaces the command, as in LTC_SCALE='apptainer exec --nv ltc-scale.sif ltc-scale'.
#
#SBATCH --job-name=ltc-scale
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

readonly TRY_AGAIN=75 TERMINATED=143

ranks=
cancelled=
# Caught from the first line, since either would end this script, and SLURM would then kill the ranks unsaved.
trap '[[ -z $ranks ]] || kill -USR1 "$ranks" 2>/dev/null || true' USR1
trap 'cancelled=yes' TERM

fail() {
    echo "Error: $*" >&2
    exit 1
}

action=train
if [[ ${1:-} == --check ]]; then
    action=check
    shift
fi
[[ ${1:-} != --config ]] || shift
[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 ]] ||
    fail "Submit this with a configuration: sbatch [FLAGS] launch/train.sbatch [--check] CONFIG [key=value ...]"
config=$1
shift

export PATH=$PATH:$PWD/.venv/bin
read -ra program <<<"${LTC_SCALE:-ltc-scale}"
command -v "${program[0]}" >/dev/null ||
    fail "${program[0]} is not on PATH. Submit from the repository after 'make install', or activate its environment" \
        "and let sbatch export it."

# This script runs on the first node, as rank 0 will. Its port is below those that outgoing connections take.
MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
MASTER_PORT=$(
    python3 - $((20000 + SLURM_JOB_ID % 10000)) <<'PYTHON'
import contextlib, socket, sys

for port in range(int(sys.argv[1]), 32768):
    with contextlib.suppress(OSError), socket.socket() as trial:
        trial.bind(("", port))
        print(port)
        break
PYTHON
)
export MASTER_ADDR MASTER_PORT PYTHONUNBUFFERED=1
# Left over from the submitting shell, these would make every task the same rank.
unset RANK LOCAL_RANK WORLD_SIZE

# sbatch's --export would apply to srun too, and keep all of the above from the ranks.
export SLURM_EXPORT_ENV=ALL
# These hide a node's other GPUs from a rank, and NCCL needs to reach them. --gpu-bind=none is no cure: SLURM 22.05 then
# drops CUDA_VISIBLE_DEVICES, and a rank could take another job's GPU.
unset SLURM_GPU_BIND SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_TRES_BIND SLURM_TRES_PER_TASK

# From SLURM's "4(x2),1" to "4 4 1".
expand() {
    tr , '\n' <<<"$1" | awk -F '[(x)]+' '{ for (i = 0; i < ($2 ? $2 : 1); i++) print $1 }' | xargs
}

# Only srun can tell: the nodes may differ, and an exclusive job holds more GPUs than srun is given.
count_gpus() {
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 sh -c 'echo "$SLURM_NODEID ${SLURM_GPUS_ON_NODE:-0}"' |
        sort -n | awk '/^[0-9]+ [1-9]/ { print $2 }' | xargs
}

# One rank for each GPU, unless sbatch was given a number of tasks.
tasks_given=${SLURM_NTASKS:-${SLURM_NTASKS_PER_NODE:-}}
if [[ -n $tasks_given ]]; then
    layout=$(expand "$SLURM_TASKS_PER_NODE")
elif [[ -z ${SLURM_GPUS_ON_NODE:-} ]]; then
    layout=$(expand "1(x$SLURM_JOB_NUM_NODES)")
elif layout=$(count_gpus) && [[ -z $layout ]]; then
    # With --exclusive alone, srun has to ask for the job's GPUs.
    export SLURM_GPUS_PER_NODE=$SLURM_GPUS_ON_NODE
    layout=$(count_gpus)
fi
read -ra node_ranks <<<"$layout"
read -ra node_cores <<<"$(expand "$SLURM_JOB_CPUS_PER_NODE")"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
((${#node_ranks[@]} == ${#nodes[@]})) || fail "srun did not find GPUs on every node. Give --gpus-per-node."

# srun gives all ranks the same number of cores, and waits for ever if one node has too few.
cores=${node_cores[0]}
hosts=()
for n in "${!nodes[@]}"; do
    share=$((node_cores[n] / node_ranks[n]))
    ((share > 0)) ||
        fail "${nodes[n]} has ${node_cores[n]} cores for ${node_ranks[n]} ranks. Add --cpus-per-gpu=12 or --exclusive."
    cores=$((share < cores ? share : cores))
    for _ in $(seq "${node_ranks[n]}"); do hosts+=("${nodes[n]}"); done
done
[[ -z $tasks_given ]] || cores=${SLURM_CPUS_PER_TASK:-$cores}
export SLURM_CPUS_PER_TASK=$cores

placement=("--ntasks-per-node=${node_ranks[0]}")
if [[ $layout != "$(expand "${node_ranks[0]}(x${#nodes[@]})")" ]]; then
    # Left to itself, srun would spread the ranks by the nodes' cores and not by their GPUs.
    placement=(--distribution=arbitrary "--nodelist=$(IFS=, && echo "${hosts[*]}")")
fi

job=$SLURM_JOB_ID
settings=("data.stage=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}" "monitoring.host=$MASTER_ADDR")
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    # One of an array's tasks has the whole array's job id, and would requeue them all.
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    # `ltc-scale sweep` gives a folder with a configuration for each task.
    if [[ -f $config/$SLURM_ARRAY_TASK_ID.json ]]; then
        config+=/$SLURM_ARRAY_TASK_ID.json
    else
        settings+=("--target-number=$SLURM_ARRAY_TASK_ID")
    fi
fi

# Ranks that have saved exit non-zero, so killing the rest at the first exit would hide their status.
srun --ntasks="${SLURM_NTASKS:-${#hosts[@]}}" "${placement[@]}" --cpus-per-task="$cores" \
    --kill-on-bad-exit=0 --wait=60 "${program[@]}" "$action" --config="$config" "${settings[@]}" "$@" &
ranks=$!

# A trapped signal ends a wait early; the last one gives srun's own status.
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks" || true; done
status=0
wait "$ranks" || status=$?

# After SIGTERM it is for SLURM to say whether the job comes back.
if ((status == TRY_AGAIN)) && [[ -z $cancelled ]]; then
    echo "Saved before the time limit; requeueing job $job."
    scontrol requeue "$job"
elif ((status == TERMINATED)) && [[ $(scontrol show job "$job") =~ PreemptTime=[0-9] ]]; then
    # A preempted job that ends within its grace time counts as failed, and is not requeued.
    while [[ -z $cancelled ]]; do sleep 1 || true; done
fi
exit "$status"
