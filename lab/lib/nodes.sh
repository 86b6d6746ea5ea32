# shellcheck shell=bash
# Booting a node and restarting its kubelet, from outside.

connect_node() { # NODE
  local number=${1#node} mac
  # The same address at every boot keeps the neighbours' ARP caches true.
  printf -v mac 02:00:0a:60:01:%02x "$number"
  # The kernel removes the last boot's link only some time after the halt.
  in_cluster ip link delete "veth$number" 2>/dev/null || :
  in_cluster ip link add "veth$number" type veth peer name eth0 address "$mac" netns "$(init_pid "$1")"
  in_cluster ip link set "veth$number" master br0 up
  in_cluster ip route replace "$(pod_subnet "$1")" via "$(node_address "$1")"
}

power_on() { # NODE
  cat /proc/sys/kernel/random/uuid >"$LAB/$1/boot-id"
  start_host "$1" PATH="$SYSTEM_PATH"
  connect_node "$1"
}

# Until its mounts are made, a command on the node would see the machine's /run.
has_mounted() { [[ -e /proc/$(init_pid "$1")/root/run/lab/mounted ]]; }

wait_for_runtime() { # NODE
  if is_vm "$1"; then wait_for 120 on "$1" true; else wait_for 30 has_mounted "$1"; fi
  wait_for 60 on "$1" test -S /run/containerd/containerd.sock
}

kubelet_is_healthy() { on "$1" curl -fsS --noproxy '*' --max-time 5 http://127.0.0.1:10248/healthz; }

# The boot ID tells this boot's status from what the last one left.
node_is_ready() { # NODE
  in_cluster kubectl --request-timeout=10s get node "$1" -o json | jq -e --arg boot "$(<"$LAB/$1/boot-id")" '
    .status.nodeInfo.bootID == $boot
    and any(.status.conditions[]; .type == "Ready" and .status == "True")
    and all(.spec.taints[]?; .key | test("^node.kubernetes.io/(not-ready|unreachable)$") | not)'
}

boot_node() { # NODE
  require_running control
  is_halted "$1" || die "$1 is already running"
  remove_cgroups "$1" # left behind if its PID 1 died by itself
  power_on "$1"
  wait_for_runtime "$1"
  wait_for 90 node_is_ready "$1"
}

has_ended_on() { ! on "$1" test -e "/proc/$2"; }

restart_kubelet() { # NODE
  local pid
  read_node_layout "$1"
  if has_systemd; then
    on "$1" systemctl restart kubelet.service
  else
    pid=$(on "$1" cat /run/kubelet.pid)
    # SIGCONT, as from systemd, lets a stopped kubelet act on SIGTERM.
    on "$1" sh -c "kill -TERM $pid; kill -CONT $pid" 2>/dev/null || :
    wait_for 30 has_ended_on "$1" "$pid"
  fi
  wait_for 60 kubelet_is_healthy "$1"
}
