#!/bin/sh
# flexor/block: a disk that is already attached to the node, found by a stable identity. Flexor formats and mounts it.
# Options, one of: gcePD | ebsVolumeID | cinderVolumeID | wwns and lun | rbdPool and rbdImage.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
wait_seconds=30
ids=/dev/disk/by-id

# Only plain names pass, so that none can be a pattern or lead out of /dev/disk.
plain() { case $2 in '' | [!A-Za-z0-9]* | *[!A-Za-z0-9_.-]*) fail "$1 is '$2': write letters, digits, '-', '_' and '.'" ;; esac; }

read_options() {
  flexor tool allow-options cinderVolumeID ebsVolumeID gcePD lun rbdImage rbdPool wwns
  kind=$(env | sed -n 's/^OPT_\([^=]*\)=.*/\1/p' | LC_ALL=C sort | xargs)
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

# Sets the device to a link where there is one, because a disk that is plugged in again may get another name.
find_device() {
  for device in $(candidates); do
    [ -b "$device" ] || continue
    [ "$kind" != 'rbdImage rbdPool' ] || [ ! -b "/dev/rbd/$pool/$id" ] || device=/dev/rbd/$pool/$id
    # One path of a multipath disk must not be used alone.
    for holder in "/sys/block/$(basename "$(readlink -f "$device")")"/holders/dm-*; do
      grep -qs '^mpath-' "$holder/dm/uuid" || continue
      device=$ids/dm-uuid-$(cat "$holder/dm/uuid")
      [ -b "$device" ] || device=/dev/$(basename "$holder")
    done
    return 0
  done
  return 1
}

rescan() {
  for scan in /sys/class/scsi_host/*/scan; do [ ! -w "$scan" ] || echo '- - -' >"$scan"; done
  if [ -e /run/udev/control ]; then udevadm trigger --subsystem-match=block && udevadm settle --timeout=10; fi
} >/dev/null 2>&1

read_options
deadline=$(($(date +%s) + wait_seconds))
find_device || rescan || :
until find_device; do
  [ "$(date +%s)" -lt "$deadline" ] || fail "no disk with $kind $id appeared in $wait_seconds s: attach it to this node"
  sleep 1
done
echo "device=$device" >"$FLEXOR_OUTPUT"
