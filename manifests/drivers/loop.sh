#!/bin/sh
# flexor/loop: an image file as a disk. The file is the device: Flexor formats it, and mounts it on a loop device.
# Options: size, image (by default the volume's name).
set -u
# For volumes to move between nodes, mount one shared filesystem here on all of them.
store=/var/lib/flexor-loop
largest=1Ti

reply() { jq -cn --arg status "$1" --arg message "$2" '{status: $status, message: $message}'; }
fail() { reply Failure "$1"; exit 1; }
try() { output=$("$@" 2>&1) || fail "$output"; }
option() { printf %s "$json" | jq -j --arg key "$1" '.[$key] // ""'; }
# Reads a Kubernetes quantity, such as 10Gi, 0.5G or 1e8. It may end in B. Prints nothing for other text.
bytes() {
  printf %s "$1" | jq -Rr 'capture("^ *(?<number>[0-9]*[.]?[0-9]+([eE][0-9]+)?) *(?<unit>[kKMGT]?)(?<binary>i?)B? *$") |
    (.number | tonumber) * pow(if .binary == "i" then 1024 else 1000 end; {"": 0, k: 1, K: 1, M: 2, G: 3, T: 4}[.unit]) | ceil'
}

read_options() {
  unknown=$(printf %s "$json" | jq -r 'keys - ["size", "image"] | map(select(startswith("kubernetes.io/") | not))[0] // ""')
  [ -z "$unknown" ] || fail "unknown option '$unknown': the options are size and image"
  # No pod can set a key under kubernetes.io/, so none can reach another namespace's images.
  namespace=$(option kubernetes.io/pod.namespace) volume=$(option kubernetes.io/pvOrVolumeName) name=$(option image)
  [ -n "$namespace" ] || fail "the volume has no namespace: use it through flex.flexor.dev, inline or with a claim"
  [ -n "$name" ] || name=$volume
  case $name in [!a-z0-9]* | *[!a-z0-9.-]*) fail "image is '$name': write lower-case letters, digits, '-' and '.'" ;; esac
  case $(option kubernetes.io/fsType | tr -d ' ' | tr '[:upper:]' '[:lower:]') in
    '' | ext4) smallest=1Mi ;;
    btrfs) smallest=128Mi ;;
    xfs) smallest=300Mi ;;
    *) fail "fsType must be ext4, xfs or btrfs" ;;
  esac
  size=$(bytes "$(option size)")
  case $size in '' | *[!0-9]*) size=0 ;; esac
  if ! [ "$size" -ge "$(bytes $smallest)" ] || ! [ "$size" -le "$(bytes $largest)" ]; then
    fail "size is '$(option size)': write a size from $smallest to $largest for this fsType, such as 10Gi"
  fi
  image=$store/images/$namespace/$name.img
}

# It only ever grows, to a whole number of sectors.
grow() { try truncate --size ">$((($1 + 4095) / 4096 * 4096))" "$image"; }

# Each attachment is a link, attached/NODE/VOLUME/NAMESPACE~IMAGE, since detach is told only a node and a volume.
lock() {
  try install -d -m 700 "$store" "$store/attached"
  exec 9>"$store/lock"
  try flock 9
}

# Flexor names the node that had a PersistentVolume last. Neither a new image nor an old copy may stand in for its data.
# Each node that has had an image leaves a file under seen/, which tells a shared store from a node's own.
check_last_node() {
  last=$(option kubernetes.io/flexor.lastNode) seen=$store/seen/$1/$namespace~$name
  [ -n "$last" ] || return 0
  [ -s "$image" ] || fail "$1 does not have $image: its data is on $last. Give the PersistentVolume a nodeAffinity for \
that node, or copy the image here. To start again with an empty disk, remove its annotation flexor.dev/last-node"
  [ ! -e "$seen" ] || [ -e "$store/seen/$last/$namespace~$name" ] || [ -L "$store/attached/$1/$volume/$namespace~$name" ] ||
    fail "$image on $1 is an old copy: its data is on $last. Copy the image here, and then remove $seen"
}

case $1 in
  init) echo '{"status": "Success", "capabilities": {"supportsMetrics": true}}' ;;
  attach)
    json=$2
    read_options
    lock
    holder=$(find "$store/attached" -mindepth 3 -name "$namespace~$name" ! -path "$store/attached/$3/*" -printf '%P\n' | cut -d / -f 1)
    [ -z "$holder" ] || fail "the image $name is attached to $holder: it can be on one node at a time"
    check_last_node "$3"
    try mkdir -p "$store/images/$namespace" "$store/attached/$3/$volume"
    try ln -sfn "$image" "$store/attached/$3/$volume/$namespace~$name"
    [ -s "$image" ] || grow "$size"
    try install -D /dev/null "$store/seen/$3/$namespace~$name"
    jq -cn --arg device "$image" '{status: "Success", device: $device}'
    ;;
  detach)
    lock
    # A link stays while another volume on the node has the image mounted, and goes at that one's detach.
    try mkdir -p "$store/attached/$3/$2" "$store/attached/$3/.detached"
    try find "$store/attached/$3/$2" -type l -exec mv -t "$store/attached/$3/.detached" {} +
    for link in "$store/attached/$3/.detached"/*; do
      # A loop device goes a moment after its last unmount.
      [ -z "$(losetup --associated "$link")" ] || sleep 2
      [ -n "$(losetup --associated "$link")" ] || rm -f "$link"
    done
    rmdir "$store/attached/$3/$2" "$store/attached/$3/.detached" "$store/attached/$3" 2>/dev/null
    reply Success ''
    ;;
  # The first may run on a node that does not have the file. After the second, Flexor grows the filesystem.
  expandvolume) json=$2; read_options; [ ! -e "$image" ] || grow "$4"; reply Success '' ;;
  expandfs) json=$2; read_options; grow "$5"; reply 'Not supported' '' ;;
  *) reply 'Not supported' '' ;;
esac
