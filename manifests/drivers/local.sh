#!/bin/sh
# flexor/local: a folder of the node's own disk for each claim.
# Options: path (the parent folder).
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
path=$(option path)
[ -n "$path" ] || path=/var/lib/flexor-local
parent=$FLEXOR_HOST$path
folder=$parent/$FLEXOR_VOLUME

has_valid_path() {
  case $path/ in [!/]* | */../* | *[[:cntrl:]]*) return 1 ;; esac
}

check_options() {
  allow_options path
  has_valid_path || fail "path is '$path': write an absolute path with no '..' in it, such as /mnt/disk/volumes"
  # A bind mount would ignore any other option in silence.
  flags='ro|rw|(no)?(suid|dev|exec|atime|diratime)|relatime|strictatime|'
  ! printf '%s\n' "$FLEXOR_MOUNT_OPTIONS" | tr , '\n' | grep -Evqx "$flags" ||
    fail "mountOptions is '$FLEXOR_MOUNT_OPTIONS': a folder takes only ro, nosuid, nodev, noexec and the atime options"
  [ ! -L "$folder" ] || fail "$path/$FLEXOR_VOLUME is a symlink: put the volume's folder itself there"
}

# rm's --one-file-system would still enter a bind mount of the same filesystem.
holds_a_mount() {
  escaped=$(readlink -f "$folder" | sed 's/\\/\\134/g; s/ /\\040/g; s/\t/\\011/g')
  grep -qF -e " $escaped " -e " $escaped/" /proc/self/mountinfo
}

case $1 in
  provision)
    check_options
    # Only root may enter the parent, because a pod can leave a setuid program in its volume.
    [ -d "$parent" ] || install -d -m 700 "$parent"
    install -d -m 777 "$folder"
    sync "$parent"
    ;;
  mount)
    check_options
    # An empty folder must not stand in for data on a disk that is not mounted yet.
    [ -d "$folder" ] || fail "$FLEXOR_NODE does not have $path/$FLEXOR_VOLUME: mount its disk, or put the folder back"
    mount -o "bind,$FLEXOR_MOUNT_OPTIONS" "$folder" "$FLEXOR_DIR"
    ;;
  delete)
    # With such a path, provision has made nothing.
    has_valid_path || exit 0
    [ -L "$folder" ] || [ ! -d "$folder" ] || ! holds_a_mount || fail "something is mounted on, in or from $path/$FLEXOR_VOLUME: unmount it"
    rm -rf --one-file-system "$folder"
    ;;
esac
