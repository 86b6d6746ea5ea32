#!/bin/sh
# flexor/git: a checkout of a repository, made when the pod starts. With flexor.dev/refresh-seconds, it follows its branch.
# Options: repository, revision, directory. Secret: username and password, or ssh-privatekey and known_hosts.
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
store=$FLEXOR_HOST/var/lib/flexor-git
# An ID that owns nothing on the node.
cloner=2147483000
work_name=$(printf %s "$FLEXOR_DIR" | sha256sum | cut -c 1-32)
work=$store/$work_name

# The unprivileged ID cannot enter the folder of the secrets, so it gets the login as an open file.
open_login() {
  login=$(mktemp "$FLEXOR_SECRETS/..login.XXXXXX")
  printf 'username=%s\npassword=%s\n' "$(secret username)" "$(secret password)" >"$login"
  chown $cloner "$login"
  exec 3<"$login"
  rm "$login"
}

# ssh reads its key from a file, and runs only as a user that /etc/passwd has. This runs in a mount namespace of its own.
prepare_ssh() {
  command -v ssh >/dev/null || fail "this node has no ssh: install OpenSSH's client, or use the component driver-tools"
  # The other two names are those of Flux and git-sync.
  for key in ssh-privatekey identity ssh; do [ ! -e "$FLEXOR_SECRETS/$key" ] || break; done
  [ -n "$(secret "$key")" ] || fail "the volume's Secret has no ssh-privatekey: add a private key that has no passphrase"
  [ -n "$(secret known_hosts)" ] || fail "the volume's Secret has no known_hosts: add the server's key, as ssh-keyscan prints it"
  mkdir -p "$work/ssh"
  mount -t tmpfs -o mode=700,uid=$cloner tmpfs "$work/ssh"
  cd "$work/ssh"
  # ssh refuses a key with Windows line ends, or with no final line end.
  printf '%s\n' "$(secret "$key")" | tr -d '\r' | install -m 600 -o $cloner /dev/stdin key
  secret known_hosts | tr -d '\r' | install -m 600 -o $cloner /dev/stdin known_hosts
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
  allow_options repository revision directory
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
  case $revision in -*) fail "revision is '$revision': write a branch, a tag or a commit" ;; esac
  [ -n "$directory" ] || directory=$(basename -- "$(printf %s "$repository" | sed 's|^[^/]*:||')" .git)
  case /$directory/ in
    //* | */../* | */.git/*) fail "directory is '$directory': write '.' or a relative path, with no '..' or '.git' in it" ;;
  esac
  if [ -n "$FLEXOR_REFRESH_SECONDS" ]; then
    directory=$(realpath --canonicalize-missing --no-symlinks --relative-to=/ "/$directory")
    case $directory in ..*) fail "directory is '$directory': names that begin with '..' are the driver's own, so choose another" ;; esac
  fi
}

# A clone has only branches and tags, and knows a branch by another name than refs/heads/NAME.
fetch() {
  git check-ref-format --allow-onelevel "$revision" && git fetch --quiet origin "$revision" 2>/dev/null &&
    git rev-parse --quiet --verify 'FETCH_HEAD^{commit}'
}

check_out() {
  cd "$work/volume"
  git clone --quiet --no-checkout --template= -- "$repository" "./$directory"
  cd "./$directory"
  [ -n "$revision" ] || revision=HEAD
  commit=$(git rev-parse --quiet --verify "$revision^{commit}" || git rev-parse --quiet --verify "origin/$revision^{commit}" || fetch) ||
    fail "the repository has no revision '$revision': write a branch, a tag, a commit or a full ref"
  git checkout --quiet --detach "$commit"
}

# The pod can change anything in its volume. So things are made outside, and only renamed into its top folder.
put_link() { # NAME TARGET
  ln -sfnT -- "$2" link
  mv -T link "volume/$1"
}

# With the directory ".", each name at the top of the tree gets a link.
link_top_names() {
  find new -mindepth 1 -maxdepth 1 ! -name '..*' -printf '%f\0' >names
  rm -rf links
  mkdir links
  # shellcheck disable=SC2016
  xargs -0r sh -euc 'for name; do ln -sT -- "..data/$name" "links/$name"; mv -T "links/$name" "volume/$name"; done' sh <names
}

# The kubelet binds a subPath's tree on the node. The mount table has its path from the top of its filesystem.
is_mounted() { # TREE
  case $mounted in *"/$work_name/$1/"*) ;; *) return 1 ;; esac
}

# Checks the revision's newest commit out beside the old one, and then turns the link ..data to it.
follow() {
  cd "$work"
  [ -n "$revision" ] || revision=HEAD
  git check-ref-format --allow-onelevel "$revision" || fail "revision is '$revision': to follow it, write a branch, a tag or a full ref"
  git init --quiet --bare --template= repository
  # A command that was killed leaves its locks and its download, and no other runs for this volume.
  find repository -type f \( -name '*.lock' -o -name 'tmp_*' \) -delete
  git -C repository fetch --quiet --no-tags -- "$repository" "+$revision:refs/followed"
  commit=$(git -C repository rev-parse --verify 'refs/followed^{commit}')
  old=$(readlink volume/..data | tr -cd '.0-9a-f')
  [ "$old" != "..$commit" ] || return 0
  rm -rf --one-file-system new outdated repository/index
  install -d -o $cloner new
  (umask 022 && git --git-dir repository --work-tree new read-tree --reset -u "$commit")
  chown -hR 0:0 new
  [ "$directory" != . ] || link_top_names
  # A reader may still be in the tree that is replaced now, so that one stays until the next commit.
  mkdir outdated
  mounted=$(cut -d ' ' -f 4 /proc/self/mountinfo | sed 's|$|/|')
  for tree in volume/..?*; do
    case $tree in volume/..data | "volume/$old") continue ;; esac
    [ ! -e "$tree" ] || is_mounted "$tree" || mv -t outdated "$tree"
  done
  # The branch may have returned to a commit whose tree is still mounted.
  if [ -e "volume/..$commit" ]; then mv new outdated; else mv -T new "volume/..$commit"; fi
  sync --file-system .
  put_link ..data "..$commit"
  if [ "$directory" = . ]; then
    LC_ALL=C sort -z names >kept
    find volume -mindepth 1 -maxdepth 1 -lname '..data/*' -printf '%f\0' | LC_ALL=C sort -z | LC_ALL=C comm -z -23 - kept |
      (cd volume && xargs -0r rm -f --)
  fi
  rm -rf --one-file-system outdated
}

# All volumes share the unprivileged ID, so it may enter this one's folder only while it works there.
download() {
  chown $cloner "$work"
  trap 'chown 0:0 "$work"' EXIT
  if $is_ssh; then unshare --mount --propagation slave "$0" download; else "$0" download; fi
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
