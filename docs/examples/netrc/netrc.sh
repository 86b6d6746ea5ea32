#!/bin/sh
# Gives a pod a .netrc, in memory, for the host in the option `host`, with the keys `user` and `password` of its Secret.
set -eu

reply() { jq -cn --arg status "$1" --arg message "${2-}" '{status: $status, message: $message}'; }
fail() { reply Failure "$1"; exit 1; }
try() { output=$("$@" 2>&1) || fail "$output"; }

# Through a pipe, since the options hold secrets, and any user can read a process's arguments.
option() { printf %s "$options" | jq -r --arg key "$1" '.[$key] // ""'; }
secret() { option "kubernetes.io/secret/$1" | base64 -d; }

case $1 in
  init) echo '{"status": "Success", "capabilities": {"attach": false}}' ;;
  mount)
    folder=$2 options=$3
    host=$(option host) user=$(secret user) password=$(secret password)
    case $host in "" | *[!A-Za-z0-9.-]*) fail "set the option host to a host's name" ;; esac
    if [ -z "$user" ] || [ -z "$password" ]; then fail "give the volume a Secret with the keys user and password"; fi
    mountpoint -q "$folder" || try mount -t tmpfs -o size=1m,mode=755,nodev,nosuid tmpfs "$folder"
    printf 'machine %s login %s password %s\n' "$host" "$user" "$password" >"$folder/.netrc"
    reply Success
    ;;
  unmount)
    if mountpoint -q "$2"; then try umount "$2"; fi
    reply Success
    ;;
  *) reply 'Not supported' ;;
esac
