#!/bin/sh
# flexor/smb: an SMB share, or a folder in it.
# Options: source (//host/share), subDir, onDelete. Secret: username, password, domain.
set -eu
# shellcheck source-path=SCRIPTDIR source=share.sh
. flexor-share.sh
source=$(option source | tr '\134' /) sub_dir=$(option subDir | tr '\134' /)
on_delete=$(option onDelete | tr -d ' ' | tr '[:upper:]' '[:lower:]')
# Samba shows a symlink as the folder that it leads to, so no client can tell where a recursive removal would go.
[ -n "$on_delete" ] || on_delete=archive
username=$(flexor tool secret username)
password=$(flexor tool secret password)
domain=$(flexor tool secret domain)
case $username in
  *\\*) domain=$(printf %s "$username" | cut -d "\\" -f 1) username=$(printf %s "$username" | cut -d "\\" -f 2-) ;;
esac

needs_no_login() { has_mount_option 'guest|sec=(none|krb5i?)'; }

check_options() {
  flexor tool allow-options source subDir folder onDelete
  case $on_delete in archive | delete) ;; *) fail "onDelete is '$(option onDelete)': write archive or delete" ;; esac
  check_path source "$source"
  # mount.cifs joins all but the password to its options as they are.
  case $source in
    *,*) fail "source has a comma, which the kernel cannot take: put that part of the path in subDir" ;;
    //[!/]*/[!/]*) ;;
    *) fail "source is '$source': write //host/share" ;;
  esac
  check_folder
  case $username$domain in *,* | *[[:cntrl:]]*) fail "the Secret's username or domain has a comma or a line break: remove that" ;; esac
  case $password in *[[:cntrl:]]*) fail "the Secret's password has a line break or another control character: remove that" ;; esac
  [ -n "$username" ] || needs_no_login || fail_for_secret "username (for a guest, add guest to mountOptions)"
  ! has_mount_option '(pass(word)?2?|cred(entials)?)=.*' || fail "mountOptions has a password or credentials: put the login in the volume's Secret"
}

# SMB has no owners, so the mount itself gives the files to the pod's fsGroup.
group_options() {
  [ -n "$FLEXOR_FS_GROUP" ] && ! has_mount_option 'gid=.*' || return 0
  printf ,gid=%s,forcegid "$FLEXOR_FS_GROUP"
  for flag in $(mount_flags | grep -Ex '(dir|file)_mode=[0-7]+'); do
    case $flag in dir*) bits=070 ;; *) bits=060 ;; esac
    printf ,%s=0%o "$(echo "$flag" | cut -d = -f 1)" $((0$(echo "$flag" | cut -d = -f 2) | bits))
  done
}

# The login goes through a pipe, so it is in no argument and no file.
mount_cifs() { # FOLDER MORE_OPTIONS PASSWORD_KEY
  # A session of its own keeps another volume's old login from standing in for this one's.
  options=nosharesock,dir_mode=0777,file_mode=0777$2
  [ -z "$username" ] || options=$options,credentials=/dev/stdin
  {
    printf 'username=%s\npassword=\n%s=%s\n' "$username" "$3" "$password"
    [ -z "$domain" ] || printf 'domain=%s\n' "$domain"
  } | LC_ALL=C timeout -k 1 30 mount.cifs "$source" "$1" -o "$(mount_options "$options")$(group_options)" 2>&1
}

mount_share() { # FOLDER
  # A remount cannot change the character set, so UTF-8 is chosen now, in case a later password needs it.
  output=$(mount_cifs "$1" ,iocharset=utf8 password) && return
  code=$?
  # Error 79 means that the node lacks that character set's module.
  case $output in *'error(79)'*) output=$(mount_cifs "$1" '' password) && return || code=$? ;; esac
  case $code:$output in
    *'error(13)'* | *'error(127)'* | *'error(128)'*) cause="the server refuses the login: correct the username, password or domain in the volume's Secret" ;;
    *'error(2)'*) cause="the server has no such share: correct source" ;;
    124:* | 137:* | *'error(11'[0-5]')'* | *'error(101)'*) cause=$(network_cause 'timed out' '') ;;
    *) cause=$(network_cause "$output" "check mountOptions, and see dmesg on the node") ;;
  esac
  fail "cannot mount $source: $cause. $(printf %s "$output" | head -n 1)"
}

case $1 in
  refresh)
    check_options
    [ -n "$username" ] || exit 0
    # The kernel takes a new password once the server has refused the old one. Until then, it can keep a second one.
    mount_cifs "$FLEXOR_DIR" ,remount password >/dev/null || output=$(mount_cifs "$FLEXOR_DIR" ,remount password2) ||
      fail "the kernel does not take the new login yet. It takes a password once the server has refused the old one, and another user or domain only in a new pod. $(printf %s "$output" | head -n 1)"
    ;;
  provision) needs_no_login || require_mount_secret; serve_share provision ;;
  *) serve_share "$@" ;;
esac
