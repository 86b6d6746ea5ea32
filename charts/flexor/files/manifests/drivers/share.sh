# shellcheck shell=sh
# What the drivers of network storage share. A claim gets a folder with its volume's name, inside the class's path.
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
folder=$(option folder) sub_dir=$(option subDir)

# Some servers take a backslash for a separator.
check_path() { # OPTION PATH
  case $(printf /%s/ "$2" | tr '\134' /) in */../*) fail "$1 has '..' in it: write a path that stays inside" ;; esac
  case $2 in
    *[[:cntrl:]]*) fail "$1 has a line break or another control character: remove that" ;;
    *[$]\{*) fail "$1 is '$2', and variables are not expanded: remove them, since each claim gets a folder of its own anyway" ;;
  esac
}

check_folder() {
  check_path subDir "$sub_dir"
  case $folder in */* | *\\* | .*) fail "folder is '$folder': remove it, since only provisioning sets it" ;; esac
}

# The output says that the folder has been made, and may hold data.
report_folder() { printf 'folder=%s\n' "$FLEXOR_VOLUME" >"$FLEXOR_OUTPUT"; }

refuse_given_folder() { [ -z "$folder" ] || fail "remove the parameter folder: each claim gets its own"; }

has_mount_option() { # PATTERN
  printf '%s\n' "$FLEXOR_MOUNT_OPTIONS" | tr , '\n' | grep -Eqx " *($1) *"
}

# Prints the volume's options for mount, after the given ones.
mount_options() { # DEFAULTS
  printf %s "$1"
  [ -z "$FLEXOR_MOUNT_OPTIONS" ] || printf ,%s "$FLEXOR_MOUNT_OPTIONS"
  [ "$FLEXOR_READ_ONLY" = false ] || printf ,ro
}

# Any error but a missing name must not pass for one.
is_there() { [ -e "./$1" ] || ! LC_ALL=C stat "./$1" 2>&1 | grep -q 'No such file'; } # NAME

# A pod may have put a symlink in the share, and this node would follow it to its own files or another claim's.
# The working folder cannot be swapped afterwards.
enter() { # TOP PATH [create]
  cd -P "$1" || exit
  rest=$2/
  while [ -n "$rest" ]; do
    name=$(printf %s "$rest" | cut -d / -f 1) rest=$(printf %s "$rest" | cut -d / -f 2-)
    case $name in '' | .) continue ;; esac
    expected=$PWD/$name
    [ $# = 2 ] || [ -e "./$name" ] || [ -L "./$name" ] || mkdir -p "./$name"
    [ ! -L "./$name" ] || fail "'$name' in '$2' is a symlink: put a folder there"
    is_there "$name" || return 1
    cd -P "./$name" || fail "cannot enter '$name' in '$2': see its owner and mode on the server"
    [ "$PWD" = "$expected" ] || fail "'$name' in '$2' is a symlink: put a folder there"
  done
}

# Runs a verb of a driver that has the functions check_options, mount_share FOLDER and remove_folder NAME.
serve_share() { # VERB
  top=$(dirname "$FLEXOR_OUTPUT")/share
  case $1 in
    mount)
      check_options
      if [ -z "$sub_dir$folder" ]; then mount_share "$FLEXOR_DIR"; return; fi
      top=$FLEXOR_STATE/share
      mkdir -p "$top"
      mount_share "$top"
      trap 'cd /; umount --lazy --no-canonicalize "$top"; rmdir "$top"' EXIT
      enter "$top" "$sub_dir/$folder" || fail "the share has no folder '$sub_dir/$folder': create it, or correct subDir"
      mount --no-canonicalize --bind . "$FLEXOR_DIR"
      ;;
    provision)
      refuse_given_folder
      in_own_namespace make-folder
      report_folder
      ;;
    delete)
      if [ "$folder" = "$FLEXOR_VOLUME" ]; then
        in_own_namespace remove-folder
      else
        # provision has failed, perhaps for lack of a server. It can have left only an empty folder.
        in_own_namespace remove-empty-folder || :
      fi
      ;;
    *-folder)
      check_options
      mkdir -p "$top"
      mount_share "$top"
      change_folder "$1"
      ;;
  esac
}

# The share is unmounted with the namespace, even if the command is killed.
in_own_namespace() { unshare --mount --propagation slave "$0" "$1"; }

change_folder() { # STEP
  if [ "$1" = make-folder ]; then
    enter "$top" "$sub_dir" create || fail "cannot create '$sub_dir' in the share"
    # A later chmod would follow a symlink.
    [ -d "./$FLEXOR_VOLUME" ] || (umask 0 && mkdir "./$FLEXOR_VOLUME")
    return
  fi
  enter "$top" "$sub_dir" || return 0
  if [ "$1" = remove-folder ]; then remove_folder "$FLEXOR_VOLUME"; else rmdir "./$FLEXOR_VOLUME"; fi
}
