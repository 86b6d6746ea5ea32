# shellcheck shell=bash disable=SC2034
# Settings and small functions that the other files share.

LAB=$(realpath -m "${LAB_DIR:-/var/tmp/flexor-lab}")
MARKER=$LAB/.flexor-lab
TIMEOUT_SCALE=${LAB_TIMEOUT_SCALE:-1}
DEFAULT_PERIODS=${LAB_DEFAULT_PERIODS:-}
SYSTEM_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# A `bare` node has empty program folders. The lab's own commands on it find the programs here.
HIDDEN=/run/lab/hidden
HIDDEN_PATH=/usr/local/bin:$HIDDEN/usr/sbin:$HIDDEN/usr/bin:$HIDDEN/sbin:$HIDDEN/bin
# The `kubernetes` Service's address sits on the bridge, so no kube-proxy is needed.
API_ADDRESS=10.96.0.1
FEATURE_GATES=ClusterTrustBundle=true,ClusterTrustBundleProjection=true,PodCertificateRequest=true

say() { echo "lab: $*" >&2; }
die() { say "$@"; exit 1; }

wait_for() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1 * TIMEOUT_SCALE)) output
  shift
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || die "timed out waiting for: $*${output:+ ($output)}; see 'lab logs'"
    sleep 0.2
  done
}

# Writes standard input to FILE so that no reader sees half of it.
write_file() { # MODE FILE
  install -D -m "$1" /dev/null "$2.new"
  cat >"$2.new"
  mv -fT "$2.new" "$2"
}

# Runs a daemon, and again whenever it ends. Bash would leave it deaf to SIGINT and SIGQUIT.
supervise() { # LOG PID_FILE COMMAND...
  local log=$1 pid_file=$2
  shift 2
  while :; do
    env --default-signal --ignore-environment PATH="$PATH" "$@" >>"$log" 2>&1 &
    echo $! >"$pid_file"
    wait $! || sleep 1
  done &
}

# Anyone can make a folder in /var/tmp, so the marker counts only in one of root's.
is_lab() { [[ -O $LAB && -f $MARKER ]]; }
require_lab() { is_lab || die "there is no lab in $LAB; run 'lab up'"; }

node_names() { find "$LAB" -mindepth 1 -maxdepth 1 -name 'node[0-9]*' -printf '%f\n' | sort -V; }
has_systemd() { [[ $KIND == systemd || $KIND == vm ]]; }
node_address() { echo "10.96.1.${1#node}"; }
pod_subnet() { echo "10.244.${1#node}.0/24"; }

require_node() { # NODE
  require_lab
  [[ $1 =~ ^node[0-9]+$ && -f $LAB/$1/kind ]] || die "there is no node '$1'; there are: $(node_names | xargs)"
}

# Sets KIND and the kubelet's paths, as the node sees them, and DISK, where the machine sees them.
read_node_layout() { # NODE
  KIND=$(<"$LAB/$1/kind")
  DISK=$LAB/$1/disk
  case $KIND in
    plain | bare | vm)
      KUBELET_ROOT=/var/lib/kubelet
      KUBELET_CONFIG=/var/lib/kubelet/config.yaml
      KUBELET_KUBECONFIG=/etc/kubernetes/kubelet.conf
      KUBELET_FOLDERS=(/var/lib/kubelet /usr/libexec/kubernetes)
      ;;
    systemd) # as in systemd/kubelet.service
      KUBELET_ROOT=/var/lib/k8s/kubelet
      KUBELET_CONFIG=/var/lib/k8s/config.yaml
      KUBELET_KUBECONFIG=/var/lib/k8s/node.conf
      KUBELET_FOLDERS=(/var/lib/k8s)
      ;;
  esac
}
