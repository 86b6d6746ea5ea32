#!/bin/sh
# flexor/git: a checkout of a repository, made when the pod starts.
# Options: repository, revision, directory. Secret: username, password.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
store=$FLEXOR_HOST/var/lib/flexor-git
# An ID that owns nothing on the node.
cloner=2147483000
work=$store/$(printf %s "$FLEXOR_DIR" | sha256sum | cut -c 1-32)

secret() { [ ! -e "$FLEXOR_SECRETS/$1" ] || cat "$FLEXOR_SECRETS/$1"; }

# The unprivileged ID cannot enter the folder of the secrets, so it gets the login as an open file.
open_login() {
  login=$(mktemp "$FLEXOR_SECRETS/.login.XXXXXX")
  printf 'username=%s\npassword=%s\n' "$(secret username)" "$(secret password)" >"$login"
  chown $cloner "$login"
  exec 3<"$login"
  rm "$login"
}

git() {
  HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=https:http:git GIT_TERMINAL_PROMPT=0 \
    setpriv --reuid $cloner --regid $cloner --clear-groups --no-new-privs timeout --verbose 90 git \
    -c core.hooksPath=/dev/null -c credential.helper='!f() { cat /proc/self/fd/3; }; f' "$@"
}

read_options() {
  allow_options repository revision directory
  case $FLEXOR_MOUNT_OPTIONS in '' | ro | rw) ;; *) fail "mountOptions do not apply to a checkout: remove them" ;; esac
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
  open_login
  cd "$work/volume"
  git clone --quiet --no-checkout --template= -- "$repository" "./$directory"
  cd "./$directory"
  [ -n "$revision" ] || revision=HEAD
  commit=$(git rev-parse --quiet --verify "$revision^{commit}" || git rev-parse --quiet --verify "origin/$revision^{commit}" || fetch) ||
    fail "the repository has no revision '$revision': write a branch, a tag, a commit or a full ref"
  git checkout --quiet --detach "$commit"
}

case $1 in
  mount)
    read_options
    # It is mounted first, because Flexor then calls unmount after a failure or a timeout, and that cleans up.
    install -d -m 711 "$store"
    install -d -m 700 -o $cloner "$work"
    install -d -m 777 -o $cloner "$work/volume"
    mount --bind "$work/volume" "$FLEXOR_DIR"
    # After a reboot the pod finds its files as it left them.
    if [ ! -e "$work/done" ]; then
      find "$work/volume" -xdev -mindepth 1 -delete
      check_out
      touch "$work/done"
    fi
    chown -hR --from $cloner 0:0 "$work"
    ;;
  unmount)
    if mountpoint -q "$FLEXOR_DIR"; then umount "$FLEXOR_DIR"; fi
    rm -rf --one-file-system "$work"
    ;;
esac
