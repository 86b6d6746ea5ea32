# shellcheck shell=bash
# A `vm` node: its host runs QEMU and one ssh connection, and the node is the guest. Killing the host cuts the power.

is_vm() { [[ -f $LAB/$1/kind && $(<"$LAB/$1/kind") == vm ]]; }

# The folder's name changes with the script, so an edit of the script gives a new image.
vm_image() { echo "${LAB_CACHE:-/var/cache/flexor-lab}/vm-$(sha256sum <"$SOURCE/vm/build" | cut -c1-12)"; }

build_vm_image() {
  local image
  image=$(vm_image)
  mkdir -p "${image%/*}"
  (
    flock 9
    [[ ! -d $image ]] || exit 0
    say "building the virtual machine's disk in $image, which takes a few minutes once"
    rm -rf --one-file-system "$image.new"
    unshare --mount --pid --fork --kill-child --mount-proc "$SOURCE/vm/build" "$image.new" &>"$image.log" ||
      die "the build failed; see $image.log, which ends: $(tail -n 3 "$image.log")"
    mv -T "$image.new" "$image"
  ) 9>"$image.lock"
}

create_vm() { # NODE
  local node=$LAB/$1
  ln -s "$(vm_image)" "$node/image"
  qemu-img create -q -f qcow2 -F raw -b "$(vm_image)/disk.raw" "$node/root.qcow2"
  mkdir -p "$node/plugged" "$LAB/disks" "$DISK/etc/systemd/system/multi-user.target.wants"
  install -m 755 -t "$node" "$SOURCE/vm/boot"
  install -D -t "$DISK/usr/local/bin" "$(type -P kubelet)"
  install -m 644 -t "$DISK/etc/systemd/system" "$SOURCE/vm/kubelet.service"
  ln -s ../kubelet.service "$DISK/etc/systemd/system/multi-user.target.wants"
  ssh-keygen -q -t ed25519 -N '' -f "$node/ssh-key"
  write_file 600 "$DISK/root/.ssh/authorized_keys" <"$node/ssh-key.pub"
  # PAM and the default of ten sessions would slow down, and then refuse, a test's many commands.
  printf '%s\n' 'UsePAM no' 'MaxSessions 100' | write_file 644 "$DISK/etc/ssh/sshd_config.d/lab.conf"
}

connect_guest() { # NODE
  wait_for 30 ip link show eth0
  ip link add br0 type bridge
  ip tuntap add tap0 mode tap
  ip link set eth0 master br0 up
  ip link set tap0 master br0 up
  ip address add "10.96.2.${1#node}/16" dev br0
  ip link set br0 up
}

run_vm() { # NODE
  local node=$LAB/$1 plugged mac disks=()
  connect_guest "$1"
  printf -v mac 02:00:0a:60:03:%02x "${1#node}"
  for plugged in "$node"/plugged/*; do disks+=(-blockdev "$(jq -c .blockdev "$plugged")" -device "$(jq -c .device "$plugged")"); done
  rm -f "$node/ssh.sock"
  # The guest is the only other host with that address, and its key is not known beforehand.
  supervise "$node/ssh.log" "$node/ssh.pid" ssh -F none -N -M -S "$node/ssh.sock" -i "$node/ssh-key" -o BatchMode=yes \
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null "root@$(node_address "$1")"
  # One processor: with two, QEMU 7 sometimes crashes a kernel that patches its own code.
  qemu-system-x86_64 -nodefaults -display none -accel tcg -cpu Westmere -smp 1 -m 2G \
    -kernel "$node/image/kernel" -initrd "$node/image/initramfs" \
    -append "root=/dev/vda rw init=/lab-init console=ttyS0 net.ifnames=0 mitigations=off cryptomgr.notests quiet LAB=$LAB ADDRESS=$(node_address "$1") GATEWAY=$API_ADDRESS" \
    -chardev "file,id=console,path=$node/console.log,append=on" -serial chardev:console \
    -qmp "unix:$node/qmp.sock,server=on,wait=off" \
    -blockdev "qcow2,node-name=root,file.driver=file,file.filename=$node/root.qcow2" -device virtio-blk,drive=root \
    -device virtio-scsi -device virtio-rng \
    -netdev tap,id=lab,ifname=tap0,script=no,downscript=no -device "virtio-net,netdev=lab,mac=$mac,romfile=" \
    -virtfs "local,mount_tag=node,path=$node,security_model=none" \
    -virtfs "local,mount_tag=shared,path=$LAB/shared,security_model=none" "${disks[@]}"
}

# Without the proxy, ssh would connect by itself from the machine's network when the shared connection is down.
exec_on_vm() { # NODE COMMAND...
  local node=$1
  shift
  exec ssh -F none -S "$LAB/$node/ssh.sock" -o ProxyCommand=false "$node" -- "${*@Q}"
}
