#!/bin/sh
# flexor/git: a checkout of a repository, made when the pod starts. With flexor.dev/refresh-seconds, it follows its branch.
# Options: repository, revision, directory. Secret: username, password and ca.crt, or ssh-privatekey and known_hosts.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
store=$FLEXOR_HOST/var/lib/flexor-git
# An ID that owns nothing on the node.
cloner=2147483000
work=$store/$(printf %s "$FLEXOR_DIR" | sha256sum | cut -c 1-32)

# The unprivileged ID cannot enter the folder of the secrets, so it gets the login as an open file.
open_login() {
  username=$(flexor tool secret username GITSYNC_USERNAME GIT_SYNC_USERNAME)
  password=$(flexor tool secret password GITSYNC_PASSWORD GIT_SYNC_PASSWORD)
  login=$(mktemp "$FLEXOR_SECRETS/..login.XXXXXX")
  [ -z "$username$password" ] || printf 'username=%s\npassword=%s\n' "$username" "$password" >"$login"
  chown $cloner "$login"
  exec 3<"$login"
  rm "$login"
  authority=$(flexor tool secret ca.crt caFile)
  [ -n "$authority" ] || return 0
  export GIT_SSL_CAINFO="$work/ca.crt"
  printf '%s\n' "$authority" | install -m 644 /dev/stdin "$GIT_SSL_CAINFO"
}

# ssh reads its key from a file, and runs only as a user that /etc/passwd has. This runs in a mount namespace of its own.
prepare_ssh() {
  command -v ssh >/dev/null || fail "this node has no ssh: install OpenSSH's client, or use the component driver-tools"
  # The other names are those of Flux, git-sync and Argo CD.
  key=$(flexor tool secret ssh-privatekey identity ssh sshPrivateKey)
  hosts=$(flexor tool secret known_hosts)
  [ -n "$key" ] || fail_for_secret "ssh-privatekey (a private key with no passphrase)"
  [ -n "$hosts" ] || fail_for_secret "known_hosts (the server's key, as ssh-keyscan prints it)"
  mkdir -p "$work/ssh"
  mount -t tmpfs -o mode=700,uid=$cloner tmpfs "$work/ssh"
  cd "$work/ssh"
  printf '%s\n' "$key" | install -m 600 -o $cloner /dev/stdin key
  printf '%s\n' "$hosts" | install -m 600 -o $cloner /dev/stdin known_hosts
  echo "git:x:$cloner:$cloner::/nonexistent:/bin/sh" | install -m 644 /dev/stdin passwd
  mount --bind passwd /etc/passwd
  export GIT_SSH_COMMAND="ssh -F /dev/null -i $PWD/key -o IdentitiesOnly=yes -o BatchMode=yes -o ConnectTimeout=30 \
    -o StrictHostKeyChecking=yes -o UserKnownHostsFile=$PWD/known_hosts -o GlobalKnownHostsFile=/dev/null -o UpdateHostKeys=no"
}

git() {
  HOME=/nonexistent GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=https:http:git:ssh GIT_TERMINAL_PROMPT=0 \
    setpriv --reuid $cloner --regid $cloner --clear-groups --no-new-privs timeout --verbose 90 git \
    -c core.hooksPath=/dev/null -c gc.pruneExpire=now -c gc.autoDetach=false -c maintenance.autoDetach=false \
    -c credential.helper='!f() { cat /proc/self/fd/3; }; f' "$@"
}

read_options() {
  flexor tool allow-options repository revision directory
  case $FLEXOR_MOUNT_OPTIONS in '' | ro | rw) ;; *) fail "mountOptions do not apply to a checkout: remove them" ;; esac
  repository=$(option repository) revision=$(option revision) directory=$(option directory)
  is_ssh=false
  case $repository in
    ssh://*:*@*) fail "repository holds a password: put a key in the volume's Secret, as ssh-privatekey" ;;
    ssh://[!-]*) is_ssh=true ;;
    *://*@*) fail "repository holds a user or a password: put those in the volume's Secret, as username and password" ;;
    https://[!-]* | http://[!-]* | git://[!-]*) ;;
    *)
      printf '%s\n' "$repository" | grep -Eq '^[A-Za-z0-9_][A-Za-z0-9_.-]*@[A-Za-z0-9][A-Za-z0-9.-]*:[^:]' ||
        fail "repository is '$repository': write an https://, http://, git:// or ssh:// URL, or user@host:path"
      is_ssh=true
      ;;
  esac
  case $revision in '') revision=HEAD ;; -*) fail "revision is '$revision': write a branch, a tag or a commit" ;; esac
  [ -n "$directory" ] || directory=$(basename -- "$(printf %s "$repository" | sed 's|^[^/]*:||')" .git)
  case /$directory/ in
    //* | */../* | */.git/*) fail "directory is '$directory': write '.' or a relative path, with no '..' or '.git' in it" ;;
  esac
  if [ -n "$FLEXOR_REFRESH_SECONDS" ]; then
    directory=$(realpath --canonicalize-missing --no-symlinks --relative-to=/ "/$directory")
    case $directory in ..*) fail "directory is '$directory': names that begin with '..' are the driver's own, so choose another" ;; esac
  fi
}

# These two print the revision's commit. The server knows a ref or a whole hash, and only a copy knows a short one.
fetch_commit() {
  git check-ref-format --allow-onelevel "$revision" &&
    git fetch --quiet --no-tags -- "$repository" "+$revision:refs/followed" 2>/dev/null && git rev-parse --verify 'refs/followed^{commit}'
}

find_commit() { git rev-parse --quiet --verify "$revision^{commit}" || git rev-parse --quiet --verify "origin/$revision^{commit}"; }

fail_for_revision() { fail "the repository has no revision '$revision': write a branch, a tag, a commit or a full ref"; }

# Both would let the repository choose further servers for the node to connect to.
warn_if_incomplete() {
  ! git grep --quiet filter=lfs "$commit" -- '*.gitattributes' || set -- "its Git LFS files are only pointers."
  ! git cat-file -e "$commit:.gitmodules" 2>/dev/null || set -- "$@" "its submodules are empty."
  [ $# = 0 ] || warn "$(echo "$*" | sed 's/\. / and /') Fetch those in an init container"
}

check_out() {
  cd "$work/volume"
  git clone --quiet --no-checkout --template= -- "$repository" "./$directory"
  cd "./$directory"
  commit=$(find_commit || fetch_commit) || fail_for_revision
  git checkout --quiet --detach "$commit"
  warn_if_incomplete
}

# Checks the revision's newest commit out beside the old one, and then turns the link ..data to it.
follow() {
  cd "$work"
  rm -rf new
  if [ ! -d repository ]; then
    # A repository can fetch only from one with the same kind of hash.
    refs=$(git ls-remote -- "$repository" HEAD 'refs/heads/*')
    ! printf %s "$refs" | grep -Eq '^[0-9a-f]{64}' || export GIT_DEFAULT_HASH=sha256
    git init --quiet --bare --template= new
    mv new repository
  fi
  cd repository
  # A command that was killed leaves its locks and its download, and no other runs for this volume.
  find . -type f \( -name '*.lock' -o -name 'tmp_*' -o -path ./index \) -delete
  if ! commit=$(fetch_commit); then
    git fetch --quiet --prune -- "$repository" '+refs/heads/*:refs/remotes/origin/*' '+refs/tags/*:refs/tags/*'
    commit=$(find_commit) || fail_for_revision
  fi
  [ "$(readlink ../volume/..data)" != "..$commit" ] || return 0
  tree=$work/new/..$commit
  install -d -o $cloner "$work/new" "$tree"
  (umask 022 && git --git-dir . --work-tree "$tree" read-tree --reset -u "$commit")
  chown -hR 0:0 "$work/new"
  warn_if_incomplete
  [ "$directory" != . ] || set -- --link-names
  flexor tool switch-data "$work/volume" "$tree" "$@"
}

# All volumes share the unprivileged ID, so it may enter this one's folder only while it works there.
download() {
  chown $cloner "$work"
  trap 'chown 0:0 "$work"' EXIT
  ! $is_ssh || set -- unshare --mount --propagation slave
  output=$("$@" "$0" download 2>&1) && return
  case $output in *'could not read Username'*) fail_for_secret "username and password" ;; esac
  fail "$(network_cause "$output" "cannot check the repository out"). $(printf %s "$output" | tail -c 400)"
}

case $1 in
  mount)
    read_options
    # It is mounted first, because Flexor then calls unmount after a failure or a timeout, and that cleans up.
    install -d -m 711 "$store"
    install -d -m 700 "$work"
    install -d -m 777 "$work/volume"
    mount --bind "$work/volume" "$FLEXOR_DIR"
    # After a reboot the pod finds its files as it left them.
    [ ! -e "$work/done" ] || exit 0
    find "$work/volume" -xdev -mindepth 1 -delete
    if [ -z "$FLEXOR_REFRESH_SECONDS" ]; then
      chown $cloner "$work/volume"
      download
      chown -hR --from $cloner 0:0 "$work"
    else
      download
      if [ "$directory" != . ]; then
        mkdir -p "$(dirname "$work/volume/$directory")"
        ln -sT "$(printf %s "$directory" | tr -cd / | sed 's|/|../|g')..data" "$work/volume/$directory"
      fi
    fi
    # After a power cut the mark must not stand without the files, or be missing under the pod's own.
    sync --file-system "$work"
    touch "$work/done"
    sync "$work"
    ;;
  refresh)
    [ -n "$FLEXOR_REFRESH_SECONDS" ] || exit 0
    read_options
    download
    ;;
  download)
    read_options
    open_login
    ! $is_ssh || prepare_ssh
    if [ -z "$FLEXOR_REFRESH_SECONDS" ]; then check_out; else follow; fi
    ;;
  unmount)
    if mountpoint -q "$FLEXOR_DIR"; then umount "$FLEXOR_DIR"; fi
    rm -f "$work/done"
    rm -rf --one-file-system "$work"
    ;;
esac
