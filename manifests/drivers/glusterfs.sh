#!/bin/sh
# flexor/glusterfs: a GlusterFS volume, through the node's FUSE client.
# Options: servers (separated by commas), volume.
set -u

reply() { jq -cn --arg status "$1" --arg message "$2" '{status: $status, message: $message}'; }
fail() { reply Failure "$1"; exit 1; }
try() { output=$("$@" 2>&1) || fail "$output"; }
option() { printf %s "$json" | jq -j --arg key "$1" '.[$key] // ""'; }
log_of() { echo "/var/log/glusterfs/flexor-$(printf %s "$1" | sha256sum | cut -c 1-32).log"; }

# mount.glusterfs is a shell script that splits and expands what it is given, so only plain names may reach it.
read_options() {
  unknown=$(printf %s "$json" | jq -r 'keys - ["servers", "volume"] | map(select(startswith("kubernetes.io/") | not))[0] // ""')
  [ -z "$unknown" ] || fail "unknown option '$unknown': the options are servers and volume"
  servers=$(option servers | tr -s ', \n' '   ' | sed 's/^ //; s/ $//') volume=$(option volume)
  case " $servers" in
    ' ' | *' -'* | *[!A-Za-z0-9.\ -]*) fail "servers is '$servers': write host names or IPv4 addresses, separated by commas" ;;
  esac
  case $volume in
    '' | -* | *[!A-Za-z0-9_-]*) fail "volume is '$volume': write the name of a GlusterFS volume" ;;
  esac
}

case $1 in
  init) echo '{"status": "Success", "capabilities": {"attach": false, "requiresFSResize": false, "supportsMetrics": true}}' ;;
  mount)
    json=$3 log=$(log_of "$2")
    read_options
    first=$(echo "$servers" | cut -d ' ' -f 1) others=$(echo "$servers" | cut -s -d ' ' -f 2- | tr ' ' :)
    flags=$(option kubernetes.io/readwrite),log-level=ERROR,log-file=$log
    [ -z "$others" ] || flags=$flags,backup-volfile-servers=$others
    if ! output=$(mount -t glusterfs -o "$flags" "$first:/$volume" "$2" 2>&1) || ! mountpoint -q "$2"; then
      # The client says why only in its log.
      cause=$(sed -n 's/^[^E]* E .*\] [^ ]*: //p' "$log" 2>/dev/null | head -n 3)
      rm -f "$log"
      fail "cannot mount the volume $volume from $servers: $cause $output"
    fi
    reply Success ''
    ;;
  unmount)
    if findmnt --mountpoint "$2" >/dev/null; then try umount "$2"; fi
    rm -f "$(log_of "$2")"
    reply Success ''
    ;;
  *) reply 'Not supported' '' ;;
esac
