#!/usr/bin/env bash
# Trains under SLURM. Before the time limit it saves and requeues itself, until the run finishes.
# Submit it with torchrun on the PATH. RUN_DIR must be on storage that all nodes share, or an s3:// URL.
#
#   sbatch [sbatch's options] launch/slurm.sh RUN_DIR [dtrainer's options]
#
# For a script that uses dtrainer.lightning.Trainer, RUN_DIR is its default_root_dir:
#
#   LIGHTNING_SCRIPT=train.py sbatch [sbatch's options] launch/slurm.sh RUN_DIR [the script's options]
#
#SBATCH --job-name=dtrainer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run_dir=${1:?"Name the run folder: sbatch launch/slurm.sh RUN_DIR [options]"}
shift
program=(-m dtrainer.launch "$@" --trainer.run_dir="$run_dir")
if [[ -n ${LIGHTNING_SCRIPT:-} ]]; then program=("$LIGHTNING_SCRIPT" "$@"); fi

# After a signal torchrun gives the ranks this many seconds to save. Keep it below the 300 s in --signal above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}

newest_checkpoint() {
  # A checkpoint is a file, or with FSDP a folder that is complete once it has its manifest.
  local checkpoint newest=
  if [[ -n ${LIGHTNING_SCRIPT:-} ]]; then # That trainer rewrites a file in this folder after each save.
    stat --format='the save of %y' "$run_dir/.dtrainer-restarts" 2>/dev/null || true
    return
  fi
  if [[ $run_dir == s3://* ]]; then
    python -c 'import sys, dtrainer; print(dtrainer.Trainer(sys.argv[1], device="cpu").find_checkpoint())' "$run_dir"
    return
  fi
  for checkpoint in "$run_dir"/checkpoints/step-*; do
    if [[ ${checkpoint##*/} =~ ^step-[0-9]+(\.pt)?$ && (-f $checkpoint || -f $checkpoint/manifest.json) ]]; then
      newest=$checkpoint
    fi
  done
  echo "$newest"
}
started_from=$(newest_checkpoint)

# Before the time limit, SLURM sends SIGUSR1 to this shell only. The shell then sends SIGTERM to each node's torchrun.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# When the job is cancelled or preempted, the ranks get their own SIGTERM. This shell must wait while they save.
trap 'out_of_time=false' TERM

# This shell runs on the first node, which hosts the rendezvous. Each task fills in its own node rank.
# When a node fails, SLURM ends the others. When a node succeeds, the others may take any time, as for an export in
# on_fit_end: --wait=0 overrides a limit that the cluster may have set.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 --wait=0 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --master-addr="$(hostname)" \
  --master-port="$((20000 + SLURM_JOB_ID % 10000))" \
  "${program[@]}" &
step=$!

# A trapped signal interrupts `wait`, so repeat it until srun has exited.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step" && exit 0 || status=$?

# torchrun exits with 1 both after a failure and after a clean stop. So requeue only if the time ran out and the job
# saved a new checkpoint.
if $out_of_time && [[ $(newest_checkpoint) != "$started_from" ]]; then
  echo "Out of time at $(newest_checkpoint). Requeueing job $SLURM_JOB_ID."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
echo "Job $SLURM_JOB_ID is not requeued: it failed, was stopped, or saved nothing new before its time limit." >&2
exit "$status"
