#!/bin/sh
# flexor/git: a checkout of a repository, made when the pod starts.
# Options: repository, revision, directory. Secret: username, password.
set -u
store=/var/lib/flexor-git
# An ID that owns nothing on the node.
cloner=2147483000

reply() { jq -cn --arg status "$1" --arg message "$2" '{status: $status, message: $message}'; }
fail() { reply Failure "$1"; exit 1; }
try() { output=$("$@" 2>&1) || fail "$output"; }
# The JSON goes by a pipe: in jq's arguments, anyone could read the secrets.
option() { printf %s "$json" | jq -j --arg key "$1" '.[$key] // ""'; }
secret() { option "kubernetes.io/secret/$1" | base64 -d; }

# shellcheck disable=SC2016 # the helper reads the variables itself, so that they are in nobody's arguments
git() {
  HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=https:http:git GIT_TERMINAL_PROMPT=0 \
    GIT_USERNAME=$(secret username) GIT_PASSWORD=$(secret password) \
    setpriv --reuid $cloner --regid $cloner --clear-groups --no-new-privs timeout --verbose 90 git \
    -c core.hooksPath=/dev/null \
    -c credential.helper='!f() { printf "username=%s\npassword=%s\n" "$GIT_USERNAME" "$GIT_PASSWORD"; }; f' "$@"
}

read_options() {
  unknown=$(printf %s "$json" | jq -r 'keys - ["repository", "revision", "directory"] | map(select(startswith("kubernetes.io/") | not))[0] // ""')
  [ -z "$unknown" ] || fail "unknown option '$unknown': the options are repository, revision and directory"
  repository=$(option repository) revision=$(option revision) directory=$(option directory)
  case $repository in
    *://*@*) fail "repository holds a user or a password: put those in the volume's Secret, as username and password" ;;
    https://[!-]* | http://[!-]* | git://[!-]*) ;;
    *) fail "repository is '$repository': write an https://, http:// or git:// URL" ;;
  esac
  case $revision in -*) fail "revision is '$revision': write a branch, a tag or a commit" ;; esac
  [ -n "$directory" ] || directory=$(basename -- "$repository" .git)
  case /$directory/ in
    //* | */../* | */.git/*) fail "directory is '$directory': write '.' or a relative path, with no '..' or '.git' in it" ;;
  esac
}

# A clone has only branches and tags, and knows a branch by another name than refs/heads/NAME.
fetch() {
  git check-ref-format --allow-onelevel "$revision" && git fetch --quiet origin "$revision" 2>/dev/null &&
    git rev-parse --quiet --verify 'FETCH_HEAD^{commit}'
}

check_out() {
  cd "$work/volume" || fail "cannot enter $work/volume"
  try git clone --quiet --no-checkout --template= -- "$repository" "./$directory"
  cd "./$directory" || fail "cannot enter $directory"
  [ -n "$revision" ] || revision=HEAD
  commit=$(git rev-parse --quiet --verify "$revision^{commit}" || git rev-parse --quiet --verify "origin/$revision^{commit}" || fetch) ||
    fail "the repository has no revision '$revision': write a branch, a tag, a commit or a full ref"
  try git checkout --quiet --detach "$commit"
}

work_folder() { echo "$store/$(printf %s "$1" | sha256sum | cut -c 1-32)"; }

case $1 in
  init) echo '{"status": "Success", "capabilities": {"attach": false, "requiresFSResize": false}}' ;;
  mount)
    json=$3 work=$(work_folder "$2")
    read_options
    # Mounted first: Flexor then calls unmount after a failure, or a timeout, and that cleans up.
    try install -d -m 711 "$store"
    try install -d -m 700 -o $cloner "$work"
    try install -d -m 777 -o $cloner "$work/volume"
    try mount --bind "$work/volume" "$2"
    # After a reboot the pod finds its files as it left them.
    if [ ! -e "$work/done" ]; then
      try find "$work/volume" -xdev -mindepth 1 -delete
      check_out
      try touch "$work/done"
    fi
    try chown -hR --from $cloner 0:0 "$work"
    reply Success ''
    ;;
  unmount)
    if mountpoint -q "$2"; then try umount "$2"; fi
    try rm -rf --one-file-system "$(work_folder "$2")"
    reply Success ''
    ;;
  *) reply 'Not supported' '' ;;
esac
