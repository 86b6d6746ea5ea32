# shellcheck shell=bash
# The files that a new node starts with. Those under upper/ show through its overlays,
# and those under disk/ are in its real folders; node-init.sh mounts both.

cni_folder() {
  local folder
  for folder in /usr/lib/cni /usr/libexec/cni /opt/cni/bin; do
    [[ ! -x $folder/bridge ]] || { echo "$folder"; return; }
  done
  die "the CNI plugins are missing; run scripts/tools"
}

write_identity() { # NODE
  local etc=$LAB/$1/upper/etc
  write_file 644 "$etc/hostname" <<<"$1"
  openssl rand -hex 16 | write_file 444 "$etc/machine-id"
  printf '%s\n' '127.0.0.1 localhost' "$(node_address "$1") $1" | write_file 644 "$etc/hosts"
  write_file 644 "$etc/resolv.conf" <<<'nameserver 127.0.0.1'
}

# A node has the system's PATH only, wherever the caller's programs are.
link_programs() { # NODE
  local bin=$LAB/$1/upper/usr/local/bin program file
  mkdir -p "$bin"
  for program in kubelet containerd containerd-shim-runc-v2 ctr runc; do
    file=$(readlink -f "$(type -P "$program")")
    [[ $KIND != bare || ! $file =~ ^(/usr)?/s?bin/ ]] || file=$HIDDEN$file
    [[ $file == "/usr/local/bin/$program" ]] || ln -s "$file" "$bin/$program"
  done
}

write_runtime_config() { # NODE
  local cni=/usr/lib/cni systemd_cgroup=true shares_kernel=false
  [[ $KIND == vm ]] || cni=$(cni_folder) shares_kernel=true
  has_systemd || systemd_cgroup=false
  write_file 644 "$DISK/etc/cni/net.d/lab.conflist" <<END
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "$(pod_subnet "$1")"}}]}
END
  write_file 644 "$DISK/etc/containerd/config.toml" <<END
version = 2
# This plugin would write to the machine's /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.local/pause:1"
  restrict_oom_score_adj = $shares_kernel
  disable_apparmor = true
  cni.bin_dir = "$cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = $systemd_cgroup
END
}

write_kubelet_config() {
  local gates=${FEATURE_GATES//=/: }
  write_file 644 "$DISK$KUBELET_CONFIG" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
featureGates: {${gates//,/, }}
failSwapOn: false
resolvConf: ""
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
END
  {
    [[ -n $DEFAULT_PERIODS ]] || printf '%s\n' 'nodeLeaseDurationSeconds: 20' 'nodeStatusUpdateFrequency: 4s'
    ! has_systemd || echo 'cgroupDriver: systemd'
    [[ $KIND != systemd ]] || echo 'volumePluginDir: /var/lib/k8s/flex'
    # Only a node with its own kernel can be sure of the right to lower an OOM score and to raise a limit.
    [[ $KIND == vm ]] || printf '%s\n' 'oomScoreAdj: 0' "maxOpenFiles: $(ulimit -Hn)"
  } >>"$DISK$KUBELET_CONFIG"
}

install_units() {
  install -D -m 644 -t "$DISK/etc/systemd/system" "$SOURCE"/systemd/*.{service,socket,target}
  install -m 644 -t "$DISK/etc/systemd" "$SOURCE/systemd/journald.conf"
}

create_node() { # NODE KIND
  write_file 644 "$LAB/$1/kind" <<<"$2"
  read_node_layout "$1"
  write_identity "$1"
  if [[ $KIND == vm ]]; then create_vm "$1"; else link_programs "$1"; fi
  write_runtime_config "$1"
  write_kubelet_config
  if [[ $KIND == systemd ]]; then
    install_units
    mkdir -p "$DISK${KUBELET_ROOT%/*}/real root"
    ln -s 'real root' "$DISK$KUBELET_ROOT"
  fi
  add_token "system:node:$1" system:nodes
  set_credential "$1" certificate
}
