#!/usr/bin/env bash
# One node's containerd and kubelet: node.sh FOLDER NAME ADDRESS CGROUP, in the node's network
# namespace. Killing this process is a power cut: the node's pods and mounts go with it.
set -euo pipefail
folder=$1 name=$2 address=$3
here=$(dirname "$0")

if [ $$ != 1 ]; then
  "$here/machine.sh" join $$ "$4" "$name"
  exec unshare --pid --mount --uts --ipc --cgroup --mount-proc --kill-child "$0" "$@"
fi

echo "$name" >/proc/sys/kernel/hostname
mkdir -p "$folder"/{disk,log,kubernetes/manifests}
mount --bind "$folder/disk" /var/lib
mount --bind "$folder/log" /var/log
mount -t tmpfs run /run

# /etc/kubernetes must exist for this node alone.
mkdir /run/etc-changes /run/etc-work
mount -t overlay etc -o lowerdir=/etc,upperdir=/run/etc-changes,workdir=/run/etc-work /etc
mkdir -p /etc/kubernetes /var/lib/cni/net.d
mount --bind "$folder/kubernetes" /etc/kubernetes

# Mounted afresh, /sys shows this node's interfaces, and its own cgroups as the roots.
mount -t sysfs sysfs /sys
mount -t tmpfs cgroup /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  case $controllers in
    name=systemd) options=none,$controllers ;;
    blkio | cpu | cpuacct | cpu,cpuacct | cpuset | devices | freezer | memory | pids) options=$controllers ;;
    *) continue ;;
  esac
  mkdir "/sys/fs/cgroup/${controllers#name=}"
  mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controllers#name=}"
done </proc/self/cgroup

# These settings belong to the whole machine, and a kubelet sets any that differs. It reads stand-ins.
while read -r setting value; do
  echo "$value" >"/run/${setting##*/}"
  mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
done <<'END'
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END
mount --make-rshared /

containerd --config "$here/manifests/containerd.toml" >>/var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
for image in "$folder"/../images/*.tar; do
  ctr --connect-timeout 60s --namespace k8s.io images import "$image"
done

# As under systemd: a kubelet gives up when its first calls to the apiserver fail.
while true; do
  kubelet --config "$folder/kubelet.json" --node-ip "$address" --kubeconfig /var/lib/kubelet/kubeconfig \
    --bootstrap-kubeconfig "$folder/../joiner.kubeconfig" >>/var/log/kubelet.log 2>&1 || sleep 1
done
