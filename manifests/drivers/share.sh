# shellcheck shell=sh
# What the drivers of network storage share. A claim gets a folder with its volume's name, inside the class's path.
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
folder=$(option folder) sub_dir=$(option subDir) on_delete=delete

# Some servers take a backslash for a separator.
check_path() { # OPTION PATH
  case $(printf /%s/ "$2" | tr '\134' /) in */../*) fail "$1 has '..' in it: write a path that stays inside" ;; esac
  case $2 in *[[:cntrl:]]*) fail "$1 has a line break or another control character: remove that" ;; esac
  # A volume that exists has its data there, whatever the path looks like.
  [ -n "$folder" ] || refuse_template "$1" "$2"
}

check_folder() {
  check_path subDir "$sub_dir"
  case $folder in */* | *\\* | .*) fail "folder is '$folder': remove it, since only provisioning sets it" ;; esac
}

# The output says that the folder has been made, and may hold data.
report_folder() { printf 'folder=%s\n' "$FLEXOR_VOLUME" >"$FLEXOR_OUTPUT"; }

refuse_given_folder() { [ -z "$folder" ] || fail "remove the parameter folder: each claim gets its own"; }

# A PersistentVolume's Secret cannot be added later.
require_mount_secret() {
  [ "$FLEXOR_MOUNT_HAS_SECRET" = true ] ||
    fail "the class names no Secret for mount: set its csi.storage.k8s.io/node-publish-secret-name and -namespace"
}

has_mount_option() { mount_flags | grep -Eqx "$1"; } # PATTERN

# Prints the volume's options for mount, after the given ones.
mount_options() { # DEFAULTS
  printf %s "$1"
  [ -z "$FLEXOR_MOUNT_OPTIONS" ] || printf ,%s "$FLEXOR_MOUNT_OPTIONS"
  [ "$FLEXOR_READ_ONLY" = false ] || printf ,ro
}

# Runs a verb of a driver that has the functions check_options and mount_share FOLDER.
serve_share() { # VERB
  case $1 in
    mount)
      check_options
      if [ -z "$sub_dir$folder" ]; then mount_share "$FLEXOR_DIR"; return; fi
      top=$FLEXOR_STATE/share
      mkdir -p "$top"
      mount_share "$top"
      trap 'umount --lazy --no-canonicalize "$top"; rmdir "$top"' EXIT
      flexor tool bind-folder "$top" "$sub_dir/$folder" "$FLEXOR_DIR"
      ;;
    provision)
      refuse_given_folder
      in_share make-folder
      report_folder
      ;;
    delete)
      # Without that option, provision has failed, perhaps for lack of a server. It can have left only an empty folder.
      if [ "$folder" = "$FLEXOR_VOLUME" ]; then in_share remove-folder --content "$on_delete"; else in_share remove-folder --content keep || :; fi
      ;;
    *-folder)
      check_options
      top=$(dirname "$FLEXOR_OUTPUT")/share FLEXOR_READ_ONLY=false FLEXOR_MOUNT_OPTIONS=$(mount_flags | grep -vx ro | paste -sd ,)
      mkdir -p "$top"
      mount_share "$top"
      [ "$1" = make-folder ] || exec flexor tool "$@" "$top" "$sub_dir/$FLEXOR_VOLUME"
      flexor tool "$@" "$top" "$sub_dir/$FLEXOR_VOLUME" || fail "The node must be able to write in subDir. Under root_squash, it is the user nobody"
      ;;
  esac
}

# The share is unmounted with the namespace, even if the command is killed.
in_share() { unshare --mount --propagation slave "$0" "$@"; } # TOOL FLAG...
