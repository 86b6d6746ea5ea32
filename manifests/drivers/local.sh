#!/bin/sh
# flexor/local: a folder of the node's own disk for each claim.
# Options: path (the parent folder). kubectl flexor adopt also sets folder (its name) and adopted.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
path=$(option path)
[ -n "$path" ] || path=/var/lib/flexor-local
parent=$FLEXOR_HOST$path
if [ "$1" = capacity ]; then
  flexor tool allow-options path
  require_plain_path "$path"
  report_room "$parent" folders
  exit
fi
# A class cannot know a volume's name, so none can lead all its claims, and their delete, to one folder.
name=$FLEXOR_VOLUME known='path disk'
[ "$(option adopted)" != "$FLEXOR_VOLUME" ] || name=$(option folder) known="$known folder adopted"
case $name in '' | . | .. | */*) fail "folder is '$name': write the name of one folder in path" ;; esac
folder=$parent/$name

check_options() {
  # shellcheck disable=SC2086
  flexor tool allow-options $known
  require_plain_path "$path"
  # A bind mount would ignore any other option in silence.
  flags='ro|rw|(no)?(suid|dev|exec|atime|diratime)|relatime|strictatime'
  ! mount_flags | grep -Evqx "$flags" ||
    fail "mountOptions is '$FLEXOR_MOUNT_OPTIONS': a folder takes only ro, nosuid, nodev, noexec and the atime options"
  [ ! -L "$folder" ] || fail "$path/$name is a symlink: put the volume's folder itself there"
}

# Only root may enter the parent, because any user could read the volumes, or run a setuid program that a pod has left.
# A folder that has other uses stays as its administrator made it.
close_parent() {
  [ -d "$parent" ] || install -d -m 700 "$parent"
  [ -z "$(find "$parent/" -maxdepth 0 -user root -perm /077 ! -perm -1000)" ] ||
    [ -n "$(find "$parent/" -mindepth 1 -maxdepth 1 ! -name 'pvc-*' ! -name lost+found -print -quit)" ] || chmod go= "$parent"
}

case $1 in
  provision)
    check_options
    refuse_template path "$path"
    require_disk "$parent"
    close_parent
    install -d -m 777 "$folder"
    flexor tool size-folder --new "$folder" "$FLEXOR_SIZE"
    sync "$parent"
    [ -z "$disk" ] || printf 'disk=%s\n' "$disk" >"$FLEXOR_OUTPUT"
    ;;
  mount)
    check_options
    # An empty folder must not stand in for data on a disk that is not mounted yet.
    [ -d "$folder" ] || fail "$FLEXOR_NODE does not have $path/$name: mount its disk, or put the folder back"
    # An adopted folder may be a whole disk, whose mount point exists without it.
    [ -z "$(option adopted)" ] || [ -z "$(option disk)" ] || flexor tool require-mount "$(option disk)"
    remember_disk "$(option disk)"
    mount -o "bind,$FLEXOR_MOUNT_OPTIONS" "$folder" "$FLEXOR_DIR"
    ;;
  expand)
    check_options
    flexor tool size-folder "$folder" "$FLEXOR_SIZE"
    ;;
  delete)
    # With such a path, provision has made nothing.
    is_plain_path "$path" || exit 0
    disk=$(option disk)
    [ -d "$folder" ] || [ -z "$disk" ] || flexor tool require-mount "$disk"
    flexor tool remove-folder "$parent" "$name"
    ;;
esac
