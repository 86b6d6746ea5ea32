# shellcheck shell=bash
# What a node's PID 1 does at boot, inside the node's namespaces.

OVERLAID_FOLDERS=(/etc /srv /usr/libexec /usr/local /var/lib)
# Real folders, where an overlay would not do or the machine's own files must not show.
DISK_FOLDERS=(/etc/cni /etc/containerd /etc/kubernetes /etc/systemd /srv/node
  /var/lib/cni /var/lib/containerd /var/lib/flexor /var/log)

unmount_if_mounted() { ! mountpoint -q "$1" || umount --no-mtab --lazy "$1"; }
bind() { mkdir -p "$1" "$2" && mount --bind "$1" "$2"; }

mount_run() { # NODE
  unmount_if_mounted /run
  mount --no-mtab -t tmpfs -o mode=755 tmpfs /run
  mkdir -m 1777 /run/lock
  mkdir /run/lab
  ln -s "$LAB/$1" /run/lab/node
}

mount_folders() { # NODE
  local folder upper=$LAB/$1/upper work=$LAB/$1/work
  for folder in "${OVERLAID_FOLDERS[@]}"; do
    mkdir -p "$upper$folder" "$work$folder"
    mount -t overlay -o "lowerdir=$folder,upperdir=$upper$folder,workdir=$work$folder,index=off" overlay "$folder"
  done
  for folder in "${DISK_FOLDERS[@]}" "${KUBELET_FOLDERS[@]}"; do bind "$DISK$folder" "$folder"; done
  bind "$LAB/shared" /srv/shared
}

# The machine's disks, console and kernel log stay out of reach.
mount_dev() { # NODE
  local dev=/run/lab/dev name partitions number
  mkdir "$dev"
  mount -t tmpfs -o mode=755 tmpfs "$dev"
  for name in null zero full random urandom tty; do cp -a "/dev/$name" "$dev/"; done
  mknod -m 644 "$dev/kmsg" c 1 3 # the kubelet insists on opening it
  mknod -m 666 "$dev/fuse" c 10 229
  mknod -m 600 "$dev/btrfs-control" c 10 234
  mknod -m 600 "$dev/loop-control" c 10 237
  # No kernel fills this /dev, so the loop devices to come need their files now.
  : <"$dev/loop-control" # loads the module
  partitions=$(</sys/module/loop/parameters/max_part)
  for number in {0..127}; do mknod -m 600 "$dev/loop$number" b 7 $((number * (partitions + 1))); done
  mkdir "$dev"/{pts,shm,mqueue}
  mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts "$dev/pts"
  mount -t tmpfs tmpfs "$dev/shm"
  ln -s pts/ptmx "$dev/ptmx"
  ln -s /proc/self/fd "$dev/fd"
  ln -s fd/0 "$dev/stdin"
  ln -s fd/1 "$dev/stdout"
  ln -s fd/2 "$dev/stderr"
  touch "$dev/console" "$LAB/$1/console.log"
  mount --bind "$LAB/$1/console.log" "$dev/console"
  unmount_if_mounted /dev
  mount --move "$dev" /dev
}

# A fresh /sys shows this node's network and cgroups.
mount_sys() {
  local hierarchies=()
  is_cgroup_v2 || mapfile -t hierarchies < <(mounted_hierarchies)
  unmount_if_mounted /sys
  mount -t sysfs sysfs /sys
  mount -o remount,bind,ro /sys
  if ((${#hierarchies[@]})); then mount_cgroups_v1 "${hierarchies[@]}"; else mount_cgroups_v2; fi
}

# Most sysctls are the whole machine's: a node may not set them, and is shown the values that the kubelet wants.
mount_sysctls() { # NODE
  local setting file
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
    "kernel/random/boot_id=$(<"$LAB/$1/boot-id")"; do
    file=/run/lab/sysctl/${setting%=*}
    write_file 444 "$file" <<<"${setting#*=}"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
  mount -o remount,bind,ro /proc/sys
}

configure_network() { # NODE
  echo "$1" >/proc/sys/kernel/hostname
  wait_for 30 ip link show eth0
  ip link set lo up
  ip link set eth0 up
  ip address add "$(node_address "$1")/16" dev eth0
  ip route add default via "$API_ADDRESS"
}

# As on Talos, only the kubelet has programs such as `mount`, in a mount namespace of its own.
run_bare_init() { # NODE
  local folder folders
  mapfile -t folders < <(realpath /bin /sbin /usr/bin /usr/sbin | sort -u)
  for folder in "${folders[@]}"; do
    # On a private mount, the kubelet can remove the cover for itself alone.
    mount --bind --make-private "$folder" "$folder"
    bind "$folder" "$HIDDEN$folder"
  done
  PATH=$HIDDEN_PATH
  for folder in "${folders[@]}"; do mount -t tmpfs -o ro,mode=755 empty "$folder"; done
  run_plain_init "$1" unshare --mount --propagation unchanged \
    sh -c "umount ${folders[*]} && PATH=$SYSTEM_PATH exec \"\$@\"" sh
}

run_plain_init() { # NODE [WRAPPER_OF_THE_KUBELET...]
  supervise "$LAB/$1/containerd.log" /run/containerd.pid containerd
  wait_for 60 test -S /run/containerd/containerd.sock
  supervise "$LAB/$1/kubelet.log" /run/kubelet.pid "${@:2}" \
    /usr/local/bin/kubelet --kubeconfig="$KUBELET_KUBECONFIG" --config="$KUBELET_CONFIG" --v=2
  wait
}

# With its own unit path and no generators, systemd knows none of the machine's units.
run_systemd() {
  exec setpriv --bounding-set=-sys_module,-sys_time env --ignore-environment PATH="$PATH" container=lab \
    SYSTEMD_UNIT_PATH=/run/systemd/system.control:/run/systemd/transient:/etc/systemd/system:/run/systemd/system \
    SYSTEMD_GENERATOR_PATH=/run/lab/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/lab/none \
    /lib/systemd/systemd --unit=node.target
}

run_node() { # NODE
  read_node_layout "$1"
  mount_run "$1"
  configure_network "$1"
  mount_folders "$1"
  mount_dev "$1"
  mount_sys
  mount_sysctls "$1"
  # Shared within the node only: unshare has cut every tie to the machine's mounts.
  mount --make-rshared /
  touch /run/lab/mounted
  case $KIND in
    plain) run_plain_init "$1" ;;
    bare) run_bare_init "$1" ;;
    systemd) run_systemd ;;
  esac
}
