#!/bin/sh
# flexor/glusterfs: a GlusterFS volume, through its FUSE client.
# Options: servers (separated by commas), volume.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
logs=$FLEXOR_HOST/var/log/glusterfs
log=$logs/flexor-$(printf %s "$FLEXOR_DIR" | sha256sum | cut -c 1-32).log

# mount.glusterfs is a shell script that splits and expands what it is given, so only plain names may reach it.
read_options() {
  flexor tool allow-options servers volume
  servers=$(option servers | tr -s ', \n' '   ' | sed 's/^ //; s/ $//') volume=$(option volume)
  case " $servers" in
    ' ' | *' -'* | *[!A-Za-z0-9.\ -]*) fail "servers is '$servers': write host names or IPv4 addresses, separated by commas" ;;
  esac
  case $volume in
    '' | -* | *[!A-Za-z0-9_-]*) fail "volume is '$volume': write the name of a GlusterFS volume" ;;
  esac
}

case $1 in
  mount)
    read_options
    first=$(echo "$servers" | cut -d ' ' -f 1) others=$(echo "$servers" | cut -s -d ' ' -f 2- | tr ' ' :)
    flags=log-level=ERROR,log-file=$log
    [ -z "$others" ] || flags=$flags,backup-volfile-servers=$others
    [ -z "$FLEXOR_MOUNT_OPTIONS" ] || flags=$flags,$FLEXOR_MOUNT_OPTIONS
    [ "$FLEXOR_READ_ONLY" = false ] || flags=$flags,ro
    mkdir -p "$logs"
    if ! output=$(mount -t glusterfs -o "$flags" "$first:/$volume" "$FLEXOR_DIR" 2>&1) || ! mountpoint -q "$FLEXOR_DIR"; then
      # The client says why only in its log.
      cause=$(sed -n 's/^[^E]* E .*\] [^ ]*: //p' "$log" 2>/dev/null | head -n 3)
      rm -f "$log"
      fail "cannot mount the volume $volume from $servers: $(network_cause "$cause" "check both"). $(printf %.250s "$cause") $(printf %.150s "$output")"
    fi
    ;;
  unmount)
    if findmnt --mountpoint "$FLEXOR_DIR" >/dev/null; then umount "$FLEXOR_DIR"; fi
    rm -f "$log"
    ;;
esac
