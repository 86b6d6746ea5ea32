# shellcheck shell=bash
# Disks that are plugged into a running `vm` node. They stay plugged through a reboot, and keep their data until `down`.

qmp() ( # NODE COMMAND ARGUMENTS_JSON
  coproc socat - "UNIX-CONNECT:$LAB/$1/qmp.sock"
  echo "{\"execute\": \"qmp_capabilities\"} {\"execute\": \"$2\", \"arguments\": $3, \"id\": \"lab\"}" >&"${COPROC[1]}"
  reply=$(grep --max-count=1 '"id": "lab"' <&"${COPROC[0]}") || die "QEMU did not answer $2"
  [[ $reply != *'"error":'* ]] || die "QEMU refused $2: $(jq -r .error.desc <<<"$reply")"
)

require_plugged() { [[ -f $LAB/$1/plugged/$2 ]] || die "$1 has no disk '$2'"; }

plug_disk() { # NODE SERIAL SIZE [BUS]
  local file=$LAB/disks/$2.qcow2 driver record
  [[ $2 =~ ^[a-z][a-z0-9-]{0,19}$ ]] || die "a serial is a letter and up to 19 more letters, digits or dashes, not '$2'"
  case ${4:-virtio} in
    virtio) driver=virtio-blk-pci ;;
    scsi) driver=scsi-hd ;;
    *) die "a bus is 'virtio' or 'scsi', not '$4'" ;;
  esac
  [[ -e $file ]] || qemu-img create -q -f qcow2 "$file" "$3"
  record=$(jq -n --arg serial "$2" --arg file "$file" --arg driver "$driver" '{
    blockdev: {driver: "qcow2", "node-name": "disk-\($serial)", file: {driver: "file", filename: $file}},
    device: {driver: $driver, id: $serial, serial: $serial, drive: "disk-\($serial)"}}')
  qmp "$1" blockdev-add "$(jq -c .blockdev <<<"$record")"
  qmp "$1" device_add "$(jq -c .device <<<"$record")"
  echo "$record" >"$LAB/$1/plugged/$2"
}

unplug_disk() { # NODE SERIAL
  require_plugged "$@"
  qmp "$1" device_del "{\"id\": \"$2\"}"
  # QEMU refuses this until the device has left the guest.
  wait_for 30 qmp "$1" blockdev-del "{\"node-name\": \"disk-$2\"}"
  rm "$LAB/$1/plugged/$2"
}

grow_disk() { # NODE SERIAL SIZE
  local bytes
  require_plugged "$@"
  bytes=$(numfmt --from=iec "$3")
  qmp "$1" block_resize "{\"node-name\": \"disk-$2\", \"size\": $bytes}"
}
