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
