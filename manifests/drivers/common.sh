# shellcheck shell=sh
# The functions that the ready-made drivers share. Each driver finds this file on its PATH.

fail() { printf '%s\n' "$1" >&2; exit 1; }

# Prints nothing for an option that the volume does not have.
option() { printenv "OPT_$1" || :; }

# Prints nothing for a key that the volume's Secret does not have.
secret() { [ ! -e "$FLEXOR_SECRETS/$1" ] || cat "$FLEXOR_SECRETS/$1"; }

# A value may have several lines, so the variables are separated by NUL.
option_names() { env -0 | tr '\n\0' ' \n' | sed -n 's/^OPT_\([^=]*\)=.*/\1/p' | LC_ALL=C sort; }

allow_options() { # NAME...
  for given in $(option_names); do
    case " $* " in *" $given "*) ;; *) fail "unknown option '$given': the options are $(echo "$*" | sed 's/ /, /g')" ;; esac
  done
}

# Reads the mount table, in which a space is \040. `holder` prints the mount point of the folder's filesystem, and nothing
# for the node's root. `users` prints the mounts that are on the folder, inside it, or of it. `absent` reads mount points,
# and prints those that would have the folder if they were mounted.
mounts() { # holder|users|absent FOLDER
  FOLDER=$(readlink -m "$2" | sed 's/\\/\\134/g; s/ /\\040/g; s/\t/\\011/g') awk -v question="$1" '
    function is_within(inner, outer) { return index(inner "/", outer "/") == 1 }
    { sub(/\/$/, "", $4); sub(/\/$/, "", $5); device[NR] = $3; root[NR] = $4; point[NR] = $5 }
    is_within(ENVIRON["FOLDER"], point[NR]) && length(point[NR]) >= length(point[own]) { own = NR }
    END {
      host = ENVIRON["FLEXOR_HOST"]
      if (question == "holder") print substr(point[own], length(host) + 1)
      while (question == "absent" && (getline disk <"/dev/stdin") > 0) {
        sub(/\/+$/, "", disk)
        if (is_within(ENVIRON["FOLDER"], host disk) && length(host disk) > length(point[own])) print disk
      }
      on_disk = root[own] substr(ENVIRON["FOLDER"], length(point[own]) + 1)
      if (question == "users") for (line in point)
        if (is_within(point[line], ENVIRON["FOLDER"]) || device[line] == device[own] && is_within(root[line], on_disk)) print point[line]
    }' /proc/self/mountinfo
}

# The mount points on which this node has had volumes.
known_disks=/var/lib/flexor-disks

remember_disk() { # MOUNT_POINT
  [ -z "$1" ] || grep -qsxF -- "$1" "$FLEXOR_HOST$known_disks" || printf '%s\n' "$1" >>"$FLEXOR_HOST$known_disks" || :
}

# An empty mount point looks like any folder, so only fstab and the node's memory show that a disk belongs there.
require_disk() { # FOLDER
  absent=$({ awk '$1 !~ /^#/ && $2 ~ /^\// { print $2 }' "$FLEXOR_HOST/etc/fstab" || :; cat "$FLEXOR_HOST$known_disks" || :; } 2>/dev/null |
    mounts absent "$1" | tail -n 1)
  [ -z "$absent" ] ||
    fail "$FLEXOR_NODE has nothing mounted on $absent: mount that disk. If it is gone for good, remove it from /etc/fstab and $known_disks"
  remember_disk "$(mounts holder "$1")"
}

# A copy of a disk is whole only if nothing was written meanwhile. STAMP prints something that each write changes.
copy_while_unchanged() { # STAMP COPY
  for _ in 1 2 3; do
    before=$($1)
    [ -n "$before" ] || fail "this node cannot tell whether $FLEXOR_SOURCE_VOLUME is being written to"
    # A file's time has coarse ticks, so the copy begins in a later one.
    sleep 0.05
    $2
    after=$($1)
    [ "$after" != "$before" ] || return 0
  done
  fail "$FLEXOR_SOURCE_VOLUME was written to while it was copied: pause its writers, and the copy is made again"
}
