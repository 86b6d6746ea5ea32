#!/bin/sh
# flexor/block: a disk that is already attached to the node, found by a stable identity. Flexor formats and mounts it.
# Options, one of: gcePD | ebsVolumeID | cinderVolumeID | wwns and lun | rbdPool and rbdImage.
set -u
patience=30
ids=/dev/disk/by-id

reply() { jq -cn --arg status "$1" --arg message "$2" '{status: $status, message: $message}'; }
fail() { reply Failure "$1"; exit 1; }
option() { printf %s "$json" | jq -j --arg key "$1" '.[$key] // ""'; }

# Only plain names pass, so that none can be a pattern or lead out of /dev/disk.
plain() { case $2 in '' | [!A-Za-z0-9]* | *[!A-Za-z0-9_.-]*) fail "$1 is '$2': write letters, digits, '-', '_' and '.'" ;; esac; }

read_options() {
  kind=$(printf %s "$json" | jq -r 'keys | map(select(startswith("kubernetes.io/") | not)) | join(" ")')
  case $kind in
    gcePD | cinderVolumeID) id=$(option "$kind"); plain "$kind" "$id" ;;
    ebsVolumeID) id=$(option ebsVolumeID | sed 's|^aws://[^/]*/||'); plain "$kind" "$id" ;;
    'lun wwns')
      id=$(option wwns | tr 'A-F,' 'a-f ' | sed 's/0x//g; s/://g') lun=$(option lun)
      case $id in '' | *[!0-9a-f\ ]*) fail "wwns is '$(option wwns)': write the target ports in hex, separated by commas" ;; esac
      case $lun in '' | *[!0-9]*) fail "lun is '$lun': write a number" ;; esac
      ;;
    'rbdImage rbdPool') id=$(option rbdImage) pool=$(option rbdPool); plain rbdImage "$id"; plain rbdPool "$pool" ;;
    *) fail "the options are '$kind': set exactly one of gcePD, ebsVolumeID, cinderVolumeID, wwns with lun, or rbdPool with rbdImage" ;;
  esac
}

# Prints the paths that the disk may have.
candidates() {
  case $kind in
    gcePD) printf '%s\n' "$ids/google-$id" "$ids/scsi-0Google_PersistentDisk_$id" ;;
    ebsVolumeID) echo "$ids/nvme-Amazon_Elastic_Block_Store_$(echo "$id" | tr -d -)" ;;
    # QEMU may cut a serial to 20 characters.
    cinderVolumeID) printf '%s\n' "$ids/virtio-$(printf %.20s "$id")" "$ids/scsi-0QEMU_QEMU_HARDDISK_$id" \
      "$ids/scsi-0QEMU_QEMU_HARDDISK_$(printf %.20s "$id")" ;;
    lun*) for wwn in $id; do printf '%s\n' /dev/disk/by-path/*fc-0x"$wwn"-lun-"$lun"; done ;;
    rbd*)
      for mapped in /sys/bus/rbd/devices/*; do
        [ "$(cat "$mapped/pool" "$mapped/name" "$mapped/current_snap" 2>/dev/null | xargs)" != "$pool $id -" ] ||
          echo "/dev/rbd$(basename "$mapped")"
      done
      ;;
  esac
}

# One path of a multipath disk must not be used alone.
find_device() {
  for path in $(candidates); do
    [ -b "$path" ] || continue
    device=$(readlink -f "$path")
    for holder in "/sys/block/$(basename "$device")"/holders/dm-*; do
      ! grep -qs '^mpath-' "$holder/dm/uuid" || device=/dev/$(basename "$holder")
    done
    return
  done
  return 1
}

rescan() {
  for scan in /sys/class/scsi_host/*/scan; do [ ! -w "$scan" ] || echo '- - -' >"$scan"; done
  if [ -e /run/udev/control ]; then udevadm trigger --subsystem-match=block && udevadm settle --timeout=10; fi
} >/dev/null 2>&1

case $1 in
  init) echo '{"status": "Success", "capabilities": {"supportsMetrics": true}}' ;;
  attach) json=$2; read_options; reply Success '' ;;
  waitforattach)
    json=$3 deadline=$(($(date +%s) + patience))
    read_options
    find_device || rescan
    until find_device; do
      [ "$(date +%s)" -lt "$deadline" ] || fail "no disk with $kind $id appeared in $patience s: attach it to this node"
      sleep 1
    done
    jq -cn --arg device "$device" '{status: "Success", device: $device}'
    ;;
  # Flexor grows the filesystem, once the kernel has been told to look at the disk's size again.
  expandfs)
    again=/sys/block/$(basename "$3")/device/rescan
    [ ! -w "$again" ] || echo 1 >"$again"
    reply 'Not supported' ''
    ;;
  *) reply 'Not supported' '' ;;
esac
