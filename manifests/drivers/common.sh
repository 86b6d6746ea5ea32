# shellcheck shell=sh disable=SC2034
# The functions that the ready-made drivers share. Each driver finds this file, and `flexor tool`, on its PATH.

fail() { printf '%s\n' "$1" >&2; exit 1; }

# Prints nothing for an option that the volume does not have.
option() { printenv "OPT_$1" || :; }

# The pod gets an event that reads "The volume is mounted, but" and this text.
warn() { printf 'warning=%s\n' "$1" >"$FLEXOR_OUTPUT"; }

fail_for_secret() { # MISSING_KEY
  [ -z "$(ls "$FLEXOR_SECRETS")" ] || fail "the volume's Secret has no key $1: add it, or name a Secret that has it"
  printenv FLEXOR_DIR >/dev/null || fail "no Secret gives $1: set the class's csi.storage.k8s.io/provisioner-secret-name and -namespace"
  fail "no Secret gives $1: set the volume's nodePublishSecretRef, or the class's csi.storage.k8s.io/node-publish-secret-name and -namespace"
}

# Prints why a tool could not talk to its server, or else the given cause.
network_cause() { # OUTPUT OTHER_CAUSE
  case $1 in
    *'resolve host'* | *'resolve server'* | *'resolve address'* | *'tcp: lookup '* | *'DNS resolution'*)
      echo "the server's name does not resolve: a node does not use the cluster's DNS, so for a Service write its cluster IP" ;;
    *x509:* | *' certificate '*) echo "the server's certificate is not trusted: check its name, and put its CA in the Secret as ca.crt" ;;
    *'timed out'* | *'tion refused'* | *'No route'* | *unreachable* | *'dial tcp'* | *'not connect'* | *'suitable address'*)
      echo "the server cannot be reached: check its address, and that it serves this node" ;;
    *) echo "$2" ;;
  esac
}

mount_flags() { printf %s "$FLEXOR_MOUNT_OPTIONS" | tr , '\n'; }

refuse_template() { # OPTION PATH
  case $2 in *[$]\{* | *\{\{*) fail "$1 is '$2': only a class's pvc.metadata.namespace and pvc.metadata.name are expanded" ;; esac
}

# This file lists the mount points on which the node has had volumes.
known_disks=$FLEXOR_HOST/var/lib/flexor-disks

remember_disk() { [ -z "$1" ] || grep -qsxF -- "$1" "$known_disks" || printf '%s\n' "$1" >>"$known_disks" || :; } # MOUNT_POINT

# Sets disk to the mount point of the folder's disk.
require_disk() { disk=$(flexor tool require-disk "$1" --known "$known_disks"); remember_disk "$disk"; } # FOLDER

# The scheduler then keeps the class's claims from this node.
report_no_room() { printf 'free=0\nwarning=%s\n' "$1" >"$FLEXOR_OUTPUT"; exit 0; } # CAUSE

report_room() { # FOLDER ARGUMENT...
  cause=$(flexor tool require-disk "$1" --known "$known_disks" 2>&1) || report_no_room "$cause"
  flexor tool capacity "$@" >"$FLEXOR_OUTPUT"
}

is_plain_path() { case $1/ in [!/]* | */../* | *[[:cntrl:]]*) return 1 ;; esac; }

require_plain_path() { is_plain_path "$1" || fail "path is '$1': write an absolute path with no '..' in it, such as /mnt/disk/volumes"; }

# Sets fs_type, and the smallest size in bytes that mkfs takes for it.
read_fs_type() {
  fs_type=$(printf %s "$FLEXOR_FS_TYPE" | tr -d ' ' | tr '[:upper:]' '[:lower:]')
  case $fs_type in xfs) smallest=$((300 << 20)) ;; btrfs) smallest=$((128 << 20)) ;; *) smallest=$((1 << 20)) ;; esac
}

require_mkfs() {
  [ -z "$fs_type" ] || PATH=$PATH:$FLEXOR_HOST/sbin:$FLEXOR_HOST/usr/sbin command -v "mkfs.$fs_type" >/dev/null ||
    fail "$FLEXOR_NODE has no mkfs.$fs_type: install it, or correct the class's csi.storage.k8s.io/fstype"
}

# Flexor then runs provision, and copies the content itself.
decline_clone() { exit 69; }
