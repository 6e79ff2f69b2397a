#!/usr/bin/env bash
# What the node tests do to the machine itself. Everything else happens inside their own namespaces.
#   check        say whether this machine can run them
#   create NAME  make the cgroup NAME below the caller's own, so that the caller's limits still hold
#   remove NAME  remove it, and what runs that were killed have left
#   join PID NAME CHILD  move a process into a new cgroup below NAME
#   prioritize NAME  give NAME the CPU ahead of the caller's other processes
set -euo pipefail
hierarchies=(blkio cpu cpuacct cpuset devices freezer memory pids systemd)

unfit() {
  echo "this machine cannot run the node tests: $1. 'make test' runs all the others." >&2
  exit 2
}

check() {
  local need hierarchy
  [ "$(uname -s)" = Linux ] || unfit "they need Linux"
  [ "$(id -u)" = 0 ] || unfit "they start kubelets, so run them as root"
  for need in containerd:containerd ctr:containerd runc:runc iptables:iptables conntrack:conntrack ip:iproute2 \
    unshare:util-linux nsenter:util-linux setpriv:util-linux busybox:busybox-static buildah:buildah \
    prometheus:prometheus /usr/lib/cni/bridge:containernetworking-plugins; do
    command -v "${need%:*}" >/dev/null || unfit "${need%:*} is missing; install Debian's ${need#*:}"
  done
  ! ldd "$(command -v busybox)" >/dev/null 2>&1 || unfit "busybox is not static; install Debian's busybox-static"
  for hierarchy in "${hierarchies[@]}"; do
    [ -w "/sys/fs/cgroup/$hierarchy/tasks" ] ||
      unfit "they need cgroup v1, with a writable /sys/fs/cgroup/$hierarchy; boot a VM with systemd.unified_cgroup_hierarchy=0"
  done
  [ "$(stat --file-system --format %T "$(dirname "$0")")" != overlayfs ] ||
    unfit "containerd cannot keep its layers on an overlay; move the repository to a volume"
  unshare --net --mount --pid --fork ip link add probe type bridge 2>/dev/null ||
    unfit "namespaces and bridges cannot be made here; use a VM or a privileged container"
}

own_cgroup() {
  echo "/sys/fs/cgroup/$1$(sed -En "s/^[0-9]+:([^:]*[,=])?$1(,[^:]*)?://p" /proc/self/cgroup)"
}

make_cgroup() {
  mkdir -p "$1"
  # A new cpuset takes no process until it has CPUs and memory.
  if [ -e "$1/cpuset.cpus" ] && [ -z "$(cat "$1/cpuset.cpus")" ]; then
    cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
    cat "$1/../cpuset.mems" >"$1/cpuset.mems"
  fi
}

remove_cgroup() {
  # The kernel takes a moment to let go of processes that have ended.
  for _ in {1..100}; do
    [ -d "$1" ] || return 0
    find "$1" -depth -type d -delete 2>/dev/null || sleep 0.1
  done
  echo "cannot remove the cgroup $1" >&2
  return 1
}

case ${1:-} in
  check) check ;;
  create)
    for hierarchy in "${hierarchies[@]}"; do make_cgroup "$(own_cgroup "$hierarchy")/$2"; done
    ;;
  join)
    for hierarchy in "${hierarchies[@]}"; do
      folders+=("$(own_cgroup "$hierarchy")/$3/$4")
    done
    for folder in "${folders[@]}"; do
      make_cgroup "$folder"
      echo "$2" >"$folder/cgroup.procs"
    done
    ;;
  prioritize) echo 65536 >"$(own_cgroup cpu)/$2/cpu.shares" ;;
  remove)
    for hierarchy in "${hierarchies[@]}"; do
      remove_cgroup "$(own_cgroup "$hierarchy")/$2"
      # A name ends with the ID of the process that made it.
      for folder in "$(own_cgroup "$hierarchy")"/webhook-guard-e2e-*; do
        [ -e "/proc/${folder##*-}" ] || remove_cgroup "$folder"
      done
    done
    ;;
  *) echo "usage: $0 check | create NAME | remove NAME | join PID NAME CHILD | prioritize NAME" >&2 && exit 2 ;;
esac
