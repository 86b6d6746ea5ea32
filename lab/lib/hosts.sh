# shellcheck shell=bash
# A host is the control plane or a node: a PID 1 in namespaces of its own, whose death ends all that it started.

# Prints the machine's PID for a process, with what tells it from a later owner of that PID.
process_identity() { # PID
  local stat fields
  read -r stat <"/proc/$1/stat" || return
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] || return
  echo "${stat%% *} ${fields[19]} $(</proc/sys/kernel/random/boot_id)"
} 2>/dev/null

# For PID 1 to call while /proc is still the machine's.
record_init() { process_identity self >"$LAB/$1/init.pid"; }

init_pid() { # HOST
  local pid rest
  read -r pid rest 2>/dev/null <"$LAB/$1/init.pid" || return
  [[ $(process_identity "$pid") == "$pid $rest" ]] && echo "$pid"
}

is_running() { init_pid "$1" >/dev/null; }
is_halted() { ! is_running "$1"; }

require_running() { # HOST
  require_lab
  is_running "$1" || die "$1 is not running"
}

# A pipe or lock that a host inherited would be held until it halts.
close_inherited_descriptors() {
  local path descriptor
  for path in /proc/self/fd/*; do
    descriptor=${path##*/}
    ((descriptor <= 2)) || exec {descriptor}>&-
  done
}

start_host() { # HOST VARIABLE=VALUE...
  local host=$1
  shift
  mkdir -p "$LAB/$host"
  (
    close_inherited_descriptors
    cd /
    exec setsid --fork env --ignore-environment LAB_DIR="$LAB" LAB_TIMEOUT_SCALE="$TIMEOUT_SCALE" \
      LAB_DEFAULT_PERIODS="$DEFAULT_PERIODS" "$@" \
      unshare --net --pid --uts --ipc --fork --kill-child "$SOURCE/init" confine "$host"
  ) </dev/null >>"$LAB/$host/init.log" 2>&1
  wait_for 10 is_running "$host"
}

# A power cut: nothing gets to clean up.
halt_host() { # HOST
  local pid
  if pid=$(init_pid "$1"); then
    note_private_filesystems "$1" "$pid"
    kill -KILL "$pid"
    wait_for 60 is_halted "$1"
    detach_loops_lost_with "$1"
  fi
  remove_cgroups "$1"
}

exec_in_cluster() { # COMMAND...
  # No proxy can be reached from the cluster's network.
  exec env -u HTTP_PROXY -u HTTPS_PROXY -u ALL_PROXY -u http_proxy -u https_proxy -u all_proxy \
    KUBECONFIG="$LAB/admin.conf" KUBECACHEDIR="$LAB/kubectl-cache" \
    nsenter --target "$(init_pid control)" --net -- "$@"
}

exec_on() { # NODE COMMAND...
  local pid
  pid=$(init_pid "$1") || die "$1 is not running"
  ! is_vm "$1" || exec_on_vm "$@"
  [[ $(<"$LAB/$1/kind") != bare ]] || PATH=$HIDDEN_PATH:$PATH
  shift
  join_cgroups_of "$pid"
  # nsenter's own --wd would leave the command standing in the machine's mount table.
  # shellcheck disable=SC2016
  exec nsenter --target "$pid" --mount --uts --ipc --net --pid --cgroup -- \
    sh -c 'cd "$1" 2>/dev/null; shift; exec "$@"' lab "$PWD" "$@"
}

in_cluster() { (exec_in_cluster "$@"); }
on() { (exec_on "$@"); }
