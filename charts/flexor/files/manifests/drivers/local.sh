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
  allow_options path disk
  has_valid_path || fail "path is '$path': write an absolute path with no '..' in it, such as /mnt/disk/volumes"
  # A bind mount would ignore any other option in silence.
  flags='ro|rw|(no)?(suid|dev|exec|atime|diratime)|relatime|strictatime|'
  ! printf '%s\n' "$FLEXOR_MOUNT_OPTIONS" | tr , '\n' | grep -Evqx "$flags" ||
    fail "mountOptions is '$FLEXOR_MOUNT_OPTIONS': a folder takes only ro, nosuid, nodev, noexec and the atime options"
  [ ! -L "$folder" ] || fail "$path/$FLEXOR_VOLUME is a symlink: put the volume's folder itself there"
}

# Reads the mount table. `holder` prints the mount point of the folder's filesystem, and nothing for the node's root.
# `users` prints the mounts that are on the folder, inside it, or of it.
mounts() { # holder|users
  FOLDER=$(readlink -f "$folder" | sed 's/\\/\\134/g; s/ /\\040/g; s/\t/\\011/g') awk -v question="$1" '
    function is_within(inner, outer) { return index(inner "/", outer "/") == 1 }
    { sub(/\/$/, "", $4); sub(/\/$/, "", $5); device[NR] = $3; root[NR] = $4; point[NR] = $5 }
    is_within(ENVIRON["FOLDER"], point[NR]) && length(point[NR]) >= length(point[own]) { own = NR }
    END {
      if (question == "holder") { print substr(point[own], length(ENVIRON["FLEXOR_HOST"]) + 1); exit }
      on_disk = root[own] substr(ENVIRON["FOLDER"], length(point[own]) + 1)
      for (line in point)
        if (is_within(point[line], ENVIRON["FOLDER"]) || device[line] == device[own] && is_within(root[line], on_disk)) print point[line]
    }' /proc/self/mountinfo
}

case $1 in
  provision)
    check_options
    # Only root may enter the parent, because a pod can leave a setuid program in its volume.
    [ -d "$parent" ] || install -d -m 700 "$parent"
    install -d -m 777 "$folder"
    sync "$parent"
    disk=$(mounts holder)
    [ -z "$disk" ] || printf 'disk=%s\n' "$disk" >"$FLEXOR_OUTPUT"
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
    disk=$(option disk)
    if [ -d "$folder" ] && [ ! -L "$folder" ]; then
      # rm's --one-file-system would still enter a bind mount of the same filesystem.
      users=$(mounts users)
      [ -z "$users" ] || fail "something is mounted on, in or from $path/$FLEXOR_VOLUME: unmount $users"
    elif [ -n "$disk" ] && ! cut -d ' ' -f 5 /proc/self/mountinfo | grep -qxF "$FLEXOR_HOST$disk"; then
      fail "$FLEXOR_NODE has nothing mounted on $disk, where the volume was made: mount that disk"
    fi
    rm -rf --one-file-system "$folder"
    ;;
esac
