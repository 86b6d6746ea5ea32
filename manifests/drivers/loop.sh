#!/bin/sh
# flexor/loop: an image file as a disk. The file is the device: Flexor formats it, and mounts it on a loop device.
# Options: path (the images' folder), sparse, size, image (by default the volume's name). A class needs none.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
umask 077
# For volumes to move between nodes, mount one shared filesystem here on all of them.
on_host=$(option path)
[ -n "$on_host" ] || on_host=/var/lib/flexor-loop
store=$FLEXOR_HOST$on_host
largest=$((1 << 40))
# Each attachment is a link, attached/NODE/VOLUME/NAMESPACE~IMAGE.
attached=$store/attached/$FLEXOR_NODE
# Provisioned images have this in place of a namespace. No namespace can have the name, so no inline volume reaches them.
claims=_claims

is_provisioned() { [ "$(option provisioned)" = true ]; }

locate() { # FOLDER NAME
  device=$on_host/images/$1/$2.img link=$1~$2
  image=$FLEXOR_HOST$device
}

read_class_options() {
  flexor tool allow-options path sparse size image provisioned
  require_plain_path "$on_host"
  read_fs_type
  case $fs_type in '' | ext4 | btrfs | xfs) ;; *) fail "fsType must be ext4, xfs or btrfs" ;; esac
  case $(option sparse | tr -d ' ' | tr '[:upper:]' '[:lower:]') in
    true) sparse=--sparse kind=sparse-images ;;
    '' | false) sparse='' kind=images ;;
    *) fail "sparse is '$(option sparse)': write \"true\" or \"false\"" ;;
  esac
}

read_options() {
  read_class_options
  [ -z "$(option path)" ] || [ "$FLEXOR_VOLUME" = "$FLEXOR_VOLUME_NAME" ] || fail "an inline volume cannot choose a folder of the node: remove path"
  if is_provisioned; then
    [ -z "$(option image)" ] || fail "each claim gets an image of its own: remove the parameter image from the StorageClass"
    folder=$claims name=$FLEXOR_VOLUME asked=$FLEXOR_SIZE
  else
    # No option can set this variable, so no pod can reach another namespace's images.
    [ -n "$FLEXOR_NAMESPACE" ] || fail "the volume has no namespace: use it inline, or with a claim"
    folder=$FLEXOR_NAMESPACE name=$(option image) asked=$(option size)
    [ -n "$name" ] || name=$FLEXOR_VOLUME_NAME
  fi
  case $name in [!a-z0-9]* | *[!a-z0-9.-]*) fail "image is '$name': write lower-case letters, digits, '-' and '.'" ;; esac
  size=$(flexor tool bytes "$asked" 2>/dev/null) || size=0
  ! is_provisioned || size=$((size > 0 && size < smallest ? smallest : size))
  if [ "$size" -lt "$smallest" ] || [ "$size" -gt $largest ]; then
    fail "size is '$asked': write a size from $((smallest >> 20))Mi to 1Ti for this fsType, such as 10Gi"
  fi
  locate "$folder" "$name"
}

grow() { flexor tool size-image $sparse "$store/images" "$1" "$2"; } # FILE BYTES

# A folder that exists may have other uses, so it keeps its mode.
make_store() { [ -d "$store" ] || install -d -m 700 "$store"; install -d -m 700 "$store/images" "$store/attached"; }

lock() {
  [ -d "$store/attached" ] || make_store
  exec 9>"$store/lock"
  flock 9
}

# Flexor names the node that had a PersistentVolume last. Neither a new image nor an old copy may stand in for its data.
# Each node that has had an image leaves a file under seen/, which tells a shared store from a node's own.
check_last_node() {
  last=$FLEXOR_LAST_NODE seen=seen/$FLEXOR_NODE/$link
  [ -n "$last" ] || return 0
  [ -s "$image" ] || fail "$FLEXOR_NODE does not have $device: its data is on $last. Give the PersistentVolume a nodeAffinity \
for that node, or copy the image here. To start again with an empty disk, remove its annotation flexor.dev/last-node"
  [ ! -e "$store/$seen" ] || [ -e "$store/seen/$last/$link" ] || [ -L "$attached/$FLEXOR_VOLUME/$link" ] ||
    fail "$device on $FLEXOR_NODE is an old copy: its data is on $last. Copy the image here, and then remove $on_host/$seen"
}

is_in_use() { [ -n "$(losetup --associated "$store/images/$(basename "$1" | tr '~' /).img")" ]; }

# The node keeps one link for as long as any of its volumes has the image mounted. That goes at a later detach.
release() { # LINK
  if [ "$(find "$attached" -name "$(basename "$1")" | wc -l)" = 1 ] && is_in_use "$1"; then
    # A loop device goes a moment after its last unmount.
    sleep 2
    if is_in_use "$1"; then
      mkdir -p "$attached/.detached"
      [ "$(dirname "$1")" = "$attached/.detached" ] || mv -t "$attached/.detached" "$1"
      return
    fi
  fi
  rm "$1"
}

# The blocks that two images share are reserved for neither, so this is only for sparse ones.
reflink() { # SOURCE
  if [ ! -f "$1" ] || [ -k "$1" ] || [ -k "$image.new" ]; then decline_clone; fi
  # The source may have grown since the claim was checked.
  cp --reflink=always "$1" "$image.new" 2>/dev/null && [ "$(stat --format %s "$image.new")" -lt $((size + 4096)) ] && return
  rm -f "$image.new"
  decline_clone
}

case $1 in
  provision | clone)
    export OPT_provisioned=true
    read_options
    require_mkfs
    require_disk "$store"
    # An image that exists may be an empty one, from a provision that followed this.
    [ "$1" = provision ] || { [ -n "$sparse" ] && [ ! -e "$image" ]; } || decline_clone
    if [ ! -e "$image" ]; then
      make_store
      mkdir -p "$store/images/$claims"
      grow "$image.new" "$size"
      if [ "$1" = clone ]; then
        reflink "$store/images/$claims/$FLEXOR_SOURCE_VOLUME.img"
        grow "$image.new" "$size"
      fi
      mv "$image.new" "$image"
    fi
    sync "$store/images/$claims"
    echo provisioned=true >"$FLEXOR_OUTPUT"
    ;;
  # No option chooses the image, so it can reach only the one that provision made for this volume.
  delete)
    # With such a path, provision has made nothing.
    is_plain_path "$on_host" || exit 0
    locate $claims "$FLEXOR_VOLUME"
    # An image that is missing may only be on a disk that is not mounted.
    if is_provisioned && [ ! -e "$image" ]; then
      require_disk "$store"
      [ -d "$store/images/$claims" ] ||
        fail "$FLEXOR_NODE does not have $on_host/images/$claims: mount its disk. If that is gone for good, create the folder"
    fi
    [ ! -e "$image" ] || ! is_in_use "$link" || fail "$device is still on a loop device: end that use"
    rm -f "$image" "$image.new" "$store"/seen/*/"$link"
    ;;
  attach)
    read_options
    [ -s "$image" ] || require_disk "$store"
    lock
    holder=$(find "$store/attached" -mindepth 3 -name "$link" ! -path "$attached/*" -printf '%P\n' | cut -d / -f 1)
    [ -z "$holder" ] || fail "the image $name is attached to $holder: it can be on one node at a time"
    check_last_node
    [ -s "$image" ] || ! is_provisioned || fail "$FLEXOR_NODE does not have $device: put it back, or delete the claim"
    mkdir -p "$store/images/$folder" "$attached/$FLEXOR_VOLUME"
    ln -sfn "$device" "$attached/$FLEXOR_VOLUME/$link"
    # The first release linked an inline volume under its name in the pod. After a reboot, no detach would remove that.
    [ "$FLEXOR_VOLUME" = "$FLEXOR_VOLUME_NAME" ] || [ ! -L "$attached/$FLEXOR_VOLUME_NAME/$link" ] || is_in_use "$link" ||
      { rm "$attached/$FLEXOR_VOLUME_NAME/$link"; rmdir --ignore-fail-on-non-empty "$attached/$FLEXOR_VOLUME_NAME"; }
    [ -s "$image" ] || grow "$image" "$size"
    install -D /dev/null "$store/seen/$FLEXOR_NODE/$link"
    echo "device=$device" >"$FLEXOR_OUTPUT"
    ;;
  # It checks no option, since it also follows an attach that refused them. It needs no space, since a delete waits for it.
  detach)
    is_plain_path "$on_host" && [ -d "$attached" ] || exit 0
    lock
    for link in "$attached/$FLEXOR_VOLUME"/* "$attached/.detached"/*; do
      [ ! -L "$link" ] || release "$link"
    done
    for folder in "$attached/$FLEXOR_VOLUME" "$attached/.detached" "$attached"; do
      [ ! -d "$folder" ] || rmdir --ignore-fail-on-non-empty "$folder"
    done
    ;;
  capacity)
    read_class_options
    report_room "$store/images" $kind --smallest "$smallest"
    ;;
  # This may run on a node that does not have the file. Flexor then runs it again on the node of the pod.
  expand)
    read_options
    [ ! -e "$image" ] || grow "$image" "$FLEXOR_SIZE"
    ;;
esac
