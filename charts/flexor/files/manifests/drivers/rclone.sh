#!/bin/sh
# flexor/rclone: a bucket, or a prefix in it, through rclone's FUSE client.
# Options: remote (name:path), endpoint. Secret: rclone.conf.
set -eu
if [ "$1" = probe ]; then
  # Older releases cannot take new keys while they run.
  rclone version | awk -F '[v.]' 'NR == 1 { exit !($2 > 1 || $3 >= 64) }' && exit
  echo "rclone is older than 1.64: install a release from rclone.org, or use the component driver-tools" >&2
  exit 1
fi
# shellcheck source-path=SCRIPTDIR source=share.sh
. flexor-share.sh
# shellcheck source-path=SCRIPTDIR source=rclone-cache.sh
! printenv FLEXOR_STATE >/dev/null || . flexor-rclone-cache.sh
name=$(option remote | cut -s -d : -f 1) path=$(option remote | cut -s -d : -f 2- | sed 's|^/*||; s|/*$||')
# The socket is as good as a root shell, so it is among the secrets. Its whole path could be too long for a socket.
cd "$FLEXOR_SECRETS"
socket=..control config=..config
flags=$(mount_options '' | tr , '\n' | sed 's/^ *-*//; s/ *$//; s/  */=/')
# A PersistentVolume's options cannot be edited, but its mountOptions can.
endpoint=$(option endpoint)
[ -n "$endpoint" ] || endpoint=$(printf '%s\n' "$flags" | sed -n 's/^endpoint=//p' | tail -n 1)

check_options() {
  allow_options remote endpoint folder
  case $name in '' | *[,=]*) fail "remote is '$(option remote)': write name:path, with the name of a remote in the Secret's rclone.conf" ;; esac
  check_path remote "$name:/$path"
  check_folder
  [ -e rclone.conf ] || fail "the volume's Secret has no key rclone.conf: add it, or name a Secret that has it"
  # Whoever chooses the server can make the node fetch any address, and read the answer as a file.
  case $endpoint:$FLEXOR_SECRET_NAMESPACE in
    : | ":$FLEXOR_NAMESPACE")
      fail "the volume's own namespace can write its Secret, so an administrator must name the server: set the option endpoint, \
or add endpoint=URL to the PersistentVolume's mountOptions" ;;
  esac
}

# Prints the volume's remote alone, under a fixed name. A tenant may have written the Secret, and other settings
# would run programs on the node, or use its files or its identity.
allowed_config() {
  NAME=$name ENDPOINT=$endpoint awk '
    function trim(text) { gsub(/^[ \t\r]+|[ \t\r]+$/, "", text); return text }
    function refuse(cause) { print "rclone.conf " cause >"/dev/stderr"; exit 1 }
    BEGIN {
      keys["s3"] = "provider access_key_id secret_access_key session_token region endpoint location_constraint acl " \
        "bucket_acl storage_class server_side_encryption sse_kms_key_id sse_customer_algorithm sse_customer_key_base64 " \
        "force_path_style list_version no_check_bucket no_head directory_markers requester_pays use_multipart_etag " \
        "sign_accept_encoding use_unsigned_payload"
      keys["b2"] = "account key endpoint hard_delete"
      keys["azureblob"] = "account key sas_url endpoint access_tier no_check_container directory_markers"
      keys["webdav"] = "url vendor user pass bearer_token"
    }
    { line = trim($0) }
    line ~ /^\[.*\]$/ { is_own = trim(substr(line, 2, length(line) - 2)) == ENVIRON["NAME"]; is_found += is_own; next }
    !is_own || line ~ /^([#;]|$)/ { next }
    {
      key = trim(substr(line, 1, index(line, "=") - 1)); value = trim(substr(line, index(line, "=") + 1))
      if (key !~ /^[a-z][a-z0-9_.]*$/ || value ~ /[\001-\037]/) bad_line = NR
      else if (value != "" && !(key == "env_auth" && value == "false") && key != "description") { values[key] = value; lines[key] = NR }
    }
    END {
      if (!is_found) refuse("has no section [" ENVIRON["NAME"] "]: add it unencrypted, or correct remote")
      if (bad_line) refuse("has no key = value in line " bad_line ": correct that")
      type = values["type"]
      if (!(type in keys)) refuse("has the type \"" type "\": the types are s3, b2, azureblob and webdav")
      for (key in values) if (index(" type " keys[type] " ", " " key " ") == 0) refuse("may not have line " lines[key] " (" key "): remove it")
      if (ENVIRON["ENDPOINT"] != "") {
        key = type == "webdav" ? "url" : "endpoint"
        if ("sas_url" in values || key in values && values[key] != ENVIRON["ENDPOINT"]) refuse("names another server than the option endpoint: remove that line")
        values[key] = ENVIRON["ENDPOINT"]
      }
      print "[remote]"
      count = split("type " keys[type], names, " ")
      for (at = 1; at <= count; at++) if (names[at] in values) print names[at] " = " values[names[at]]
    }' rclone.conf
}

# rclone may write to its configuration, so it gets a copy. The Secret can change at any moment, so it is read only once.
write_config() { # TEXT
  printf '%s\n' "$1" >$config.new
  mv $config.new $config
}

use_secret() {
  new=$(allowed_config)
  write_config "$new"
}

s3_keys='access_key_id|secret_access_key|session_token'
credentials="$s3_keys|key|pass|bearer_token"

hash_without() { printf '%s\n' "$2" | grep -Ev "^($1) " | sha256sum; } # KEYS TEXT

# Prints a hash of the settings that say where the data is.
place_of() { hash_without "$credentials" "$(printf '%s\n' "$1" | sed '/^sas_url /s/?.*//')"; }

# Another server must not get the writes that were meant for this one. A cache of 0.2.0 has a hash with the other types'
# credentials in it, and perhaps without the endpoint that an administrator has added since.
is_same_place() {
  { place_of "$1"; hash_without "$s3_keys" "$1"; [ -z "$endpoint" ] || hash_without "$s3_keys|endpoint" "$1"; } | grep -qxFf "$FLEXOR_STATE/place"
}

choose_config() {
  if [ -d "$cache" ]; then
    if new=$(allowed_config) && is_same_place "$new"; then write_config "$new"; return; fi
    # A healing keeps the settings of the last daemon. A reboot has removed those.
    [ ! -e $config ] || return 0
    ! has_unsent_files || fail "rclone.conf has changed, and files still wait for the old server: put its old settings back"
    rm -rf --one-file-system "$cache"
  fi
  use_secret
  place_of "$new" >"$FLEXOR_STATE/place"
  sync "$FLEXOR_STATE/place"
}

set_location() { # FOLDER
  location=remote:$(printf %s "$path/$1" | sed 's|^/||; s|/$||')
}

# One attempt of a short command. Flexor does the retries.
try_rclone() { HOME=/nonexistent timeout -k 1 "$@" --config $config --contimeout 10s --retries 1 --low-level-retries 2 --log-format ''; }

read_remote() { # COMMAND ARGUMENT...
  try_rclone 90 rclone "$@" 2>..errors || [ $? = 3 ] ||
    fail "a file that waits for its upload needs bytes from the server: check the server and the keys. $(tail -n 1 ..errors | tail -c 300)"
}

# rclone would mount a remote that it cannot use.
check_access() {
  output=$(try_rclone 25 rclone lsf --dirs-only --max-depth 1 "$location" 2>&1 >/dev/null) && return
  case $?:$output in
    # The listing is only long.
    124:*) return 0 ;;
    3:*) cause="the server has no such bucket or folder: create it, or correct remote" ;;
    *'dial tcp'*) cause="the server cannot be reached: check its address in rclone.conf" ;;
    *40[13]* | *Signature* | *AccessKey*) cause="the server refuses the login: correct the keys in rclone.conf" ;;
    *) cause="check rclone.conf" ;;
  esac
  fail "cannot read $name:$path: $cause. $(printf %s "$output" | tail -n 1 | tail -c 300)"
}

mount_remote() {
  set -- --allow-other --umask 000 --vfs-cache-mode writes --vfs-cache-max-size 1G --dir-cache-time 30s
  while IFS= read -r flag; do
    case $flag in
      '' | rw | endpoint=*) ;;
      ro) set -- "$@" --read-only ;;
      vfs-* | dir-cache-time=* | attr-timeout=* | uid=* | gid=* | umask=* | dir-perms=* | file-perms=* | buffer-size=* | \
        transfers=* | bwlimit=* | no-modtime | no-checksum | use-server-modtime | default-permissions | links | read-only)
        set -- "$@" "--$flag" ;;
      *) fail "mountOptions has '$flag': write rclone's flags for the cache and for files, such as vfs-cache-max-size=10G or uid=1000" ;;
    esac
  done <<END
$flags
END
  # A cache must be resumed even while the server is away.
  [ -d "$cache" ] || check_access
  prepare_cache
  rm -f $socket ..log
  mkfifo ..log
  echo $$ >..pid
  { guard_daemon $$ <..log || :; } &
  HOME=/nonexistent exec rclone mount "$location" "$FLEXOR_DIR" "$@" --config "$FLEXOR_SECRETS/$config" \
    --cache-dir "$cache" --rc --rc-no-auth --rc-addr unix://$socket 2>..log
}

# The request is on stdin, since it may hold keys.
control() { # METHOD
  curl --disable --silent --show-error --fail --max-time 20 --noproxy '*' --unix-socket $socket \
    --header 'Content-Type: application/json' --data-binary @- "http://localhost/$1"
}

daemon_answers() { echo '{}' | control rc/noop >/dev/null 2>&1; }

# With this exit code, Flexor keeps the pod, and starts a new daemon if the old one has gone.
fail_with_unsent_files() { printf '%s\n' "$1" >&2; exit 75; }

wait_for_uploads() {
  deadline=$(($(date +%s) + 80)) looks=0
  while has_unsent_files; do
    daemon_answers || fail_with_unsent_files "rclone has ended with files that it has not uploaded"
    [ "$(date +%s)" -lt $deadline ] ||
      fail_with_unsent_files "rclone has files that it has not uploaded yet: wait, or check the server and the keys"
    # Flexor runs no refresh while this call runs.
    [ $((looks % 10)) != 0 ] || "$0" use-new-keys 2>/dev/null || :
    looks=$((looks + 1))
    sleep 0.2
  done
}

is_s3() { printf '%s\n' "$1" | grep -qx 'type = s3'; } # CONFIG

give_new_keys() {
  new=$(allowed_config)
  [ "$new" != "$(cat $config)" ] || return 0
  { is_s3 "$new" && is_same_place "$new"; } ||
    fail "only the keys of an S3 remote can change under a mounted volume: delete the pod to use the new rclone.conf"
  printf '%s\n' "$new" | LOCATION=$location awk '
    function quote(text) { gsub(/["\\]/, "\\\\&", text); return "\"" text "\"" }
    function pair(key) { return quote(key) ":" quote(values[key]) }
    { values[$1] = substr($0, length($1) + 4) }
    END {
      printf "{\"command\":\"set\",\"fs\":%s,", quote(ENVIRON["LOCATION"])
      printf "\"opt\":{%s,%s,%s}}", pair("access_key_id"), pair("secret_access_key"), pair("session_token")
    }' | control backend/command >/dev/null
  write_config "$new"
}

change_folder() { # STEP
  check_options
  use_secret
  set_location ''
  check_access
  set_location "$FLEXOR_VOLUME"
  # With no bucket in the path, the volume is a bucket of its own.
  try_rclone 100 rclone "$1" "$location" --s3-no-check-bucket="$([ -n "$path" ] && echo true || echo false)"
}

set_location "$folder"
case $1 in
  mount)
    check_options
    choose_config
    mount_remote
    ;;
  unmount)
    wait_for_uploads
    daemon_answers || rm -rf --one-file-system "$cache"
    ;;
  refresh)
    check_options
    give_new_keys
    ;;
  # No pod has the volume any more, so a daemon that cannot take new credentials can be replaced.
  use-new-keys)
    check_options
    new=$(allowed_config)
    if is_s3 "$new"; then
      give_new_keys
    elif [ "$new" != "$(cat $config)" ] && is_same_place "$new" && daemon_answers; then
      kill -KILL "$(cat ..pid)"
    fi
    ;;
  make-whole)
    shift
    for unsent; do make_whole "$unsent"; done
    ;;
  is-whole)
    shift
    for unsent; do is_whole "$unsent"; done
    ;;
  provision)
    refuse_given_folder
    change_folder mkdir
    report_folder
    ;;
  delete)
    if [ "$folder" = "$FLEXOR_VOLUME" ]; then
      check_options
      use_secret
      # purge would also erase the old versions in a bucket that keeps those. 3 says that the folder is not there.
      try_rclone 90 rclone delete "$location" || [ $? = 3 ]
      # A bucket that has old versions cannot be removed.
      try_rclone 15 rclone rmdirs "$location" || :
    else
      # provision has failed, perhaps for lack of a server. It can have left only an empty folder.
      "$0" remove-empty-folder || :
    fi
    ;;
  remove-empty-folder) change_folder rmdir ;;
esac
