#!/usr/bin/env bash
# Runs a command beside a throwaway Slurm: one controller and one machine, which also poses as two
# more nodes. All of it lives in a network namespace that has only loopback.
set -euo pipefail

if [ "$(id -u)" != 0 ]; then
    echo "Slurm's daemons need root. Run: sudo make test-slurm" >&2
    exit 1
fi
export PATH="$PATH:/usr/sbin:/sbin"

if [ "${1:-}" != --in-namespace ]; then
    for program in slurmctld slurmd srun munged ip; do
        if ! command -v "$program" >/dev/null; then
            apt-get update -qq
            DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
                slurm-wlm munge iproute2
            break
        fi
    done
    runtime="$(cd "$(dirname "$0")/../.." && pwd)/.venv/apptainer"
    export PATH="$PATH:$runtime/bin"
    if ! command -v apptainer singularity >/dev/null && command -v micromamba >/dev/null; then
        micromamba create -y -q -p "$runtime" --override-channels -c conda-forge apptainer ||
            echo "Apptainer could not be installed, so its test will be skipped." >&2
    fi
    exec unshare --net bash "$0" --in-namespace "$@"
fi
shift

ip link set lo up
# getaddrinfo resolves nothing while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo

home=$(mktemp -d)
chmod 755 "$home"
daemons=()
finish() {
    # In reverse, for the others need munged to say goodbye.
    for ((at = ${#daemons[@]} - 1; at >= 0; at--)); do
        kill "${daemons[at]}" 2>/dev/null && wait "${daemons[at]}" || true
    done
    rm -rf "$home"
}
trap finish EXIT
daemon() {
    "$@" >>"$home/daemons.log" 2>&1 &
    daemons+=($!)
}
await() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.2
    done
    cat "$home/daemons.log" >&2
    echo "Slurm did not start. Its log is above." >&2
    exit 1
}
all_idle() { [ "$(sinfo --noheader --Node --states=idle 2>/dev/null | wc -l)" = 3 ]; }

machine=$(hostname -s)
node_here="NodeHostname=$machine NodeAddr=127.0.0.1 CPUs=8"
export SLURM_CONF="$home/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=waferc
SlurmUser=root
SlurmctldHost=$machine(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$home/munge.socket

StateSaveLocation=$home/controller
SlurmctldPidFile=$home/controller.pid
SlurmdSpoolDir=$home/%n
SlurmdPidFile=$home/%n.pid

# No cgroups, and more CPUs than the machine may have.
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
# Only the backfill scheduler starts a job of several components.
SchedulerParameters=bf_interval=1
KillWait=5

NodeName=solo Port=17001 $node_here
NodeName=pair1 Port=17002 $node_here
NodeName=pair2 Port=17003 $node_here
PartitionName=one Nodes=solo Default=YES
PartitionName=two Nodes=pair[1-2]
END

mungekey --create --keyfile="$home/munge.key"
daemon munged --foreground --socket="$home/munge.socket" --key-file="$home/munge.key" \
    --seed-file="$home/munge.seed" --pid-file="$home/munge.pid"
await test -S "$home/munge.socket"
mkdir "$home"/{controller,solo,pair1,pair2}
daemon slurmctld -D -c
for node in solo pair1 pair2; do
    daemon slurmd -D -N "$node"
done
await all_idle

TEST_SLURM_CONF="$SLURM_CONF" "$@"
