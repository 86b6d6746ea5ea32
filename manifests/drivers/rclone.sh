#!/bin/sh
# flexor/rclone: a bucket, or a prefix in it, through rclone's FUSE client.
# Options: remote (name:path), endpoint. Secret: rclone.conf, ca.crt.
set -eu
if [ "$1" = probe ]; then
  echo fsGroup=false >"$FLEXOR_OUTPUT"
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
flags=$(mount_options '' | tr , '\n' | sed 's/^-*//; s/  */=/')
# A PersistentVolume's options cannot be edited, but its mountOptions can.
endpoint=$(option endpoint)
[ -n "$endpoint" ] || endpoint=$(printf '%s\n' "$flags" | sed -n 's/^endpoint=//p' | tail -n 1)

check_options() {
  flexor tool allow-options remote endpoint folder
  case $name in '' | *[,=]*) fail "remote is '$(option remote)': write name:path, with the name of a remote in the Secret's rclone.conf" ;; esac
  check_path remote "$name:/$path"
  check_folder
  [ -e rclone.conf ] || fail_for_secret rclone.conf
  # Whoever chooses the server can make the node fetch any address, and read the answer as a file.
  case $endpoint:$FLEXOR_SECRET_NAMESPACE in
    : | ":$FLEXOR_NAMESPACE")
      fail "the volume's own namespace can write its Secret, so an administrator must name the server: set the option endpoint, \
or add endpoint=URL to the PersistentVolume's mountOptions" ;;
  esac
}

# These say where the data is, and who reads it. Their order is a part of the hash that a cache is stored with.
keys_of_s3='provider access_key_id secret_access_key session_token region endpoint location_constraint acl bucket_acl storage_class
  server_side_encryption sse_kms_key_id sse_customer_algorithm sse_customer_key_base64 force_path_style list_version no_check_bucket
  no_head directory_markers requester_pays use_multipart_etag sign_accept_encoding use_unsigned_payload'
tuning='chunk_size|upload_concurrency|upload_cutoff|copy_cutoff|disable_checksum|disable_http2|list_chunk|list_url_encode'
tuning="$tuning|no_system_metadata|use_accept_encoding_gzip|use_already_exists|use_multipart_uploads|use_presigned_request|use_x_id"
tuning="$tuning|use_data_integrity_protections|might_gzip|v2_auth|pacer_min_sleep|nextcloud_chunk_size"

setting() { printf '%s\n' "$settings" | sed -n "s/^$1 = //p" | tail -n 1; } # KEY

# Prints the volume's remote alone, under a fixed name. A tenant may have written the Secret, and other settings
# would run programs on the node, or use its files or its identity.
allowed_config() {
  settings=$(flexor tool ini rclone.conf "$name") || exit
  address=endpoint
  case $(setting type) in
    s3) keys=$keys_of_s3 ;;
    b2) keys='account key endpoint hard_delete' ;;
    azureblob) keys='account key sas_url endpoint access_tier no_check_container directory_markers' ;;
    webdav) keys='url vendor user pass bearer_token' address=url ;;
    *) fail "rclone.conf has the type \"$(setting type)\": the types are s3, b2, azureblob and webdav" ;;
  esac
  keys=$(printf 'type %s %s' "$keys" "$tuning" | tr -s ' \n' '|')
  key=$(printf '%s\n' "$settings" | grep -Evx "($keys|description) = .*|env_auth = false" | sed 's/ .*//; q')
  [ -z "$key" ] || fail "rclone.conf may not have '$key': remove it"
  # An upload holds its chunks in the node's memory.
  [ "$FLEXOR_SECRET_NAMESPACE" != "$FLEXOR_NAMESPACE" ] || ! printf '%s\n' "$settings" | grep -E 'chunk_size =|^upload_concurrency ' |
    grep -Eqvx '(nextcloud_)?chunk_size = (1[0-2][0-9]|[0-9]{1,2}) ?[Mm](iB?)?|upload_concurrency = [1-8]' ||
    fail "in a tenant's Secret, 'chunk_size' may be up to 128M, and 'upload_concurrency' up to 8: lower it"
  if [ -n "$endpoint" ]; then
    case $(setting sas_url | wc -c):$(setting $address) in 0: | "0:$endpoint") ;; *) fail "rclone.conf names another server than the option endpoint: remove that line" ;; esac
    settings=$(printf '%s\n%s = %s' "$settings" $address "$endpoint")
  fi
  echo '[remote]'
  for key in $(echo "$keys" | tr '|' ' '); do
    case $settings in *"$key = "*) setting "$key" | sed "s/^/$key = /" ;; esac
  done
}

# Without a marker object, an empty folder is lost. But a server of unknown make may store the marker as a file.
keeps_markers() { printf '%s\n' "$1" | grep -vix 'provider = \(other\|rclone\)' | grep -Eq '^(provider = |type = azureblob)'; } # CONFIG

# rclone may write to its configuration, so it gets a copy. The Secret can change at any moment, so it is read only once.
# The first lines are defaults. Keys that are limited to a prefix may not look at the bucket.
write_config() { # TEXT
  printf '[remote]\nno_check_bucket = true\ndirectory_markers = %s\n%s\n' "$(keeps_markers "$1" && echo true || echo false)" "$1" >$config.new
  mv $config.new $config
}

config_in_use() { tail -n +4 $config; }

# rclone trusts this file in addition to the node's own CAs.
use_authority() {
  flexor tool secret ca.crt >..ca.crt
  [ ! -s ..ca.crt ] || export SSL_CERT_FILE="$FLEXOR_SECRETS/..ca.crt"
}

has_new_authority() { [ "$(flexor tool secret ca.crt)" != "$(cat ..ca.crt)" ]; }

use_secret() {
  new=$(allowed_config)
  write_config "$new"
  use_authority
}

s3_keys='access_key_id|secret_access_key|session_token'
credentials="$s3_keys|key|pass|bearer_token"

hash_without() { printf '%s\n' "$2" | grep -Ev "^($1) " | sha256sum; } # KEYS TEXT

# Prints a hash of the settings that say where the data is.
place_of() { hash_without "$credentials|$tuning" "$(printf '%s\n' "$1" | sed '/^sas_url /s/?.*//')"; }

# Another server must not get the writes that were meant for this one. A cache of 0.2.0 has a hash with the other types'
# credentials in it, and perhaps without the endpoint that an administrator has added since.
is_same_place() {
  { place_of "$1"; hash_without "$s3_keys" "$1"; [ -z "$endpoint" ] || hash_without "$s3_keys|endpoint" "$1"; } | grep -qxFf "$FLEXOR_STATE/place"
}

choose_config() {
  use_authority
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

# Without the final slash, rclone looks for an object of that name, which keys that are limited to the prefix may not.
set_location() { # FOLDER
  location=remote:$(printf %s "$path/$1/" | sed 's|^/*||; s|/*$|/|; s|^/$||')
}

# One attempt of a short command. Flexor does the retries.
try_rclone() { HOME=/nonexistent timeout -k 1 "$@" --config $config --contimeout 10s --retries 1 --low-level-retries 2 --log-format ''; }

read_remote() { # COMMAND ARGUMENT...
  try_rclone 90 rclone "$@" 2>..errors || [ $? = 3 ] ||
    fail "a file that waits for its upload needs bytes from the server: check the server and the keys. $(tail -n 1 ..errors | tail -c 300)"
}

# rclone would mount a remote that it cannot use.
check_access() {
  # With markers, it would also miss a prefix that is only empty.
  unmarked=$(printf %s "$location" | sed '1s/:/,directory_markers=false:/')
  output=$(try_rclone 25 rclone lsf --dirs-only --max-depth 1 "$unmarked" 2>&1 >/dev/null) && return
  case $?:$output in
    # The listing is only long.
    124:*) return 0 ;;
    3:*) cause="the server has no such bucket or folder: create it, or correct remote" ;;
    *' 40'[13]* | *Signature* | *AccessKey*) cause="the server refuses the login: correct the keys in rclone.conf" ;;
    *) cause=$(network_cause "$output" "check rclone.conf") ;;
  esac
  fail "cannot read $name:$path: $cause. $(printf %s "$output" | tail -n 1 | tail -c 300)"
}

# Runs a command with the flags of the volume's mount.
with_flags() { # COMMAND...
  set -- "$@" --allow-other --umask 000 --vfs-cache-mode writes --vfs-cache-max-size 1G --dir-cache-time 30s
  [ -z "$FLEXOR_FS_GROUP" ] || set -- "$@" --gid "$FLEXOR_FS_GROUP"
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
  "$@"
}

mount_remote() { # FLAG...
  [ "$FLEXOR_READ_ONLY" = true ] || keeps_markers "$(config_in_use)" || config_in_use | grep -Eq '^(directory_markers|type = webdav)' ||
    warn "it keeps no empty folder for the next pod. For S3, name the provider in rclone.conf, or set directory_markers there"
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
  [ "$new" != "$(config_in_use)" ] || return 0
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

# From its parent, rclone also removes the marker of the volume's own folder.
remove_empty_folders() {
  set_location ''
  try_rclone 15 rclone rc --loopback operations/rmdirs "fs=$location" "remote=$FLEXOR_VOLUME" >/dev/null
}

set_location "$folder"
case $1 in
  mount)
    check_options
    choose_config
    with_flags mount_remote
    ;;
  unmount)
    wait_for_uploads
    daemon_answers || rm -rf --one-file-system "$cache"
    ;;
  refresh)
    check_options
    give_new_keys
    ! has_new_authority || warn "it keeps its old ca.crt: delete the pod to use the new one"
    ;;
  # No pod has the volume any more, so a daemon that cannot take new credentials can be replaced.
  use-new-keys)
    check_options
    new=$(allowed_config)
    if is_s3 "$new" && ! has_new_authority; then
      give_new_keys
    elif { [ "$new" != "$(config_in_use)" ] || has_new_authority; } && is_same_place "$new" && daemon_answers; then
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
    check_options
    require_mount_secret
    output=$(HOME=/nonexistent with_flags rclone mount --help 2>&1) || fail "correct mountOptions: $(printf '%s\n' "$output" | tail -n 1)"
    use_secret
    # WebDAV has real folders, so a missing parent is no fault, and mkdir fails for any other.
    grep -qx 'type = webdav' $config || check_access
    set_location "$FLEXOR_VOLUME"
    # With no bucket in the path, the volume is a bucket of its own.
    try_rclone 80 rclone mkdir "$location" --s3-no-check-bucket="$([ -n "$path" ] && echo true || echo false)"
    report_folder
    ;;
  delete)
    if [ "$folder" = "$FLEXOR_VOLUME" ]; then
      check_options
      use_secret
      # purge would also erase the old versions in a bucket that keeps those. 3 says that the folder is not there.
      try_rclone 90 rclone delete "$location" || [ $? = 3 ]
      # A bucket that has old versions cannot be removed.
      remove_empty_folders || :
    else
      # provision has failed, perhaps for lack of a server. It can have left only an empty folder.
      "$0" remove-empty-folders || :
    fi
    ;;
  remove-empty-folders)
    check_options
    use_secret
    remove_empty_folders
    ;;
esac
