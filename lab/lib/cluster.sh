# shellcheck shell=bash
# The life of the lab as a whole.

is_unused_folder() { [[ ! -e $LAB ]] || [[ -d $LAB && -z $(ls -A "$LAB") ]]; }

check_programs() { # KIND...
  local program
  for program in etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet containerd \
    containerd-shim-runc-v2 ctr runc busybox nginx curl ip jq losetup nsenter openssl setpriv unshare; do
    type -P "$program" >/dev/null || die "$program is missing; run scripts/tools"
  done
  if [[ " $* " == *" vm "* ]]; then
    [[ $(uname -m) == x86_64 ]] || die "a 'vm' node needs an amd64 machine, since it runs the machine's kubelet and images"
    for program in debootstrap mkfs.ext4 qemu-img qemu-system-x86_64 socat ssh; do
      type -P "$program" >/dev/null || die "$program is missing; run scripts/tools $program"
    done
  fi
  [[ " $* " != *" systemd "* || -x /lib/systemd/systemd ]] || die "systemd is missing; run scripts/tools"
  cni_folder >/dev/null
}

check_locations() {
  local folder
  [[ $LAB =~ ^[A-Za-z0-9/._-]+$ ]] || die "LAB_DIR may hold only letters, digits and /._- since it goes into mount options"
  for folder in "${OVERLAID_FOLDERS[@]}" /var/log /run /dev; do
    [[ $LAB/ != "$folder"/* ]] || die "LAB_DIR cannot be in $folder, of which each node has its own"
  done
}

claim_folder() {
  ! is_lab || die "there is a lab in $LAB already; run 'lab down' first"
  is_unused_folder || die "$LAB is not a lab's folder, and not empty; set LAB_DIR to another"
  install -d -m 700 -o root "$LAB"
  touch "$MARKER"
  mkdir -m 1777 "$LAB/shared"
}

cluster_up() { # KIND...
  local kind node image number=0
  (($#)) || set -- plain plain
  for kind; do [[ $kind =~ ^(plain|systemd|bare|vm)$ ]] || die "a node is 'plain', 'systemd', 'bare' or 'vm', not '$kind'"; done
  [[ $TIMEOUT_SCALE =~ ^[1-9][0-9]*$ ]] || die "LAB_TIMEOUT_SCALE must be a whole number above 0"
  check_programs "$@"
  check_locations
  [[ " $* " != *" vm "* ]] || build_vm_image
  claim_folder

  create_lab_cgroups
  create_pki
  for kind; do create_node "node$((++number))" "$kind"; done
  start_host control PATH="$PATH" LAB_APISERVER_FLAGS="${LAB_APISERVER_FLAGS:-}"
  build_images
  wait_for 90 in_cluster kubectl --request-timeout=10s get --raw /readyz

  for node in $(node_names); do power_on "$node"; done
  for node in $(node_names); do
    wait_for_runtime "$node"
    for image in "$LAB"/images/*.tar; do import_image "$node" "$image"; done
  done
  for node in $(node_names); do wait_for 90 node_is_ready "$node"; done
  wait_for 60 in_cluster kubectl --request-timeout=10s get serviceaccount/default configmap/kube-root-ca.crt
  touch "$LAB/up"
  cluster_status
}

cluster_down() {
  local host
  ! is_unused_folder || return 0
  is_lab || die "$LAB is not a lab's folder, so it is left alone"
  for host in $(node_names) control; do halt_host "$host"; done
  remove_cgroups
  detach_lab_loops
  # The marker goes last, so that an interrupted run can be repeated.
  find "$LAB" -mindepth 1 -maxdepth 1 ! -path "$MARKER" -exec rm -rf --one-file-system {} +
  rm "$MARKER"
  mountpoint -q "$LAB" || rmdir "$LAB"
}

cluster_status() {
  local node state
  if ! is_lab || [[ ! -e $LAB/up ]] || is_halted control; then
    echo "no lab is up in $LAB"
    return 1
  fi
  echo "a lab is up in $LAB"
  for node in $(node_names); do
    if is_running "$node"; then state=running; else state=halted; fi
    printf '%-7s %-8s %-11s %s\n' "$node" "$(<"$LAB/$node/kind")" "$(node_address "$node")" "$state"
  done
}

cluster_logs() {
  echo "Logs are in $LAB/control and $LAB/NODE, and those of pods in $LAB/NODE/disk/var/log/pods."
  find "$LAB" -mindepth 2 -maxdepth 2 -name '*.log' ! -empty ! -path "$LAB/shared/*" -print0 | sort -z |
    xargs -0 -r tail --verbose --lines=30
}
