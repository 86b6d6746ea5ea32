#!/bin/sh
# flexor/nfs: an NFS export, or a folder in it.
# Options: server, share, subDir.
set -eu
# shellcheck source-path=SCRIPTDIR source=share.sh
. flexor-share.sh
server=$(option server | tr -d ' []') share=$(option share)

check_options() {
  flexor tool allow-options server share subDir folder
  case $server in
    '' | -* | *[!A-Za-z0-9.:_-]*) fail "server is '$server': write a host name or an IP address, and put the export's path in share" ;;
    *:*:*) server=[$server] ;;
    *:*) fail "server is '$server': write a host name or an IP address, and put a port in mountOptions, as port=2049" ;;
  esac
  check_path share "$share"
  case $share in /*) ;; *) fail "share is '$share': write the export's absolute path, such as /srv/export" ;; esac
  check_folder
  ! has_mount_option bg || fail "mountOptions has bg, which would let a pod start before its volume: remove it"
}

mount_share() { # FOLDER
  output=$(LC_ALL=C timeout -k 1 30 mount -t nfs -o "$(mount_options retry=0)" "$server:$share" "$1" 2>&1) && return
  case $?:$output in
    124:* | 137:*) cause=$(network_cause 'timed out' '') ;;
    *rpc.statd*) cause="NFSv3 needs rpc.statd for its locks: start it on the node, or add nfsvers=4 or nolock to mountOptions" ;;
    *'No such file'*) cause="the server has no such share: correct share, or export it" ;;
    *'access denied'* | *'not permitted'*) cause="the server does not export this share to this node: correct share, or the server's exports" ;;
    *) cause=$(network_cause "$output" "check mountOptions") ;;
  esac
  fail "cannot mount $server:$share: $cause. $output"
}

serve_share "$@"
