#!/bin/sh
# The start of every test driver. Tests append `case` branches, each of which replies and so exits.
# shellcheck disable=SC2317,SC2329 # the appended part calls these
home=@SHARED@/$(basename "$(dirname "$0")")
mkdir -p "$home/data"
(IFS=$(printf '\t') && printf '%s\t%s\n' "$(hostname)" "$*") >>"$home/calls"

ok() { printf '{"status":"Success"%s}\n' "${1:+,$1}"; exit 0; }
fail() { jq -cn --arg message "$1" '{status: "Failure", message: $message}'; exit 1; }
unsupported() { echo '{"status":"Not supported"}'; exit 1; }
try() { output=$("$@" 2>&1) || fail "$output"; }
option() { printf %s "$1" | jq -r --arg key "$2" '.[$key] // ""'; }
