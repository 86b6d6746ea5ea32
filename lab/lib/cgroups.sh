# shellcheck shell=bash
# Each host gets its own subtree of every cgroup hierarchy, and sees that as the root.

is_cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

hierarchy_folder() { # CONTROLLERS, as in /proc/PID/cgroup
  if [[ -n $1 ]]; then
    echo "/sys/fs/cgroup/${1#name=}"
  elif is_cgroup_v2; then
    echo /sys/fs/cgroup
  else
    echo /sys/fs/cgroup/unified
  fi
}

# Prints a process's folder in each mounted hierarchy.
cgroups_of() { # PID
  local controllers path root
  while IFS=: read -r _ controllers path; do
    root=$(hierarchy_folder "$controllers")
    [[ ! -f $root/cgroup.procs ]] || echo "$root${path%/}"
  done <"/proc/$1/cgroup"
}

delegate_controllers() { # FOLDER
  local controller
  for controller in cpu cpuset io memory pids hugetlb; do
    [[ " $(<"$1/cgroup.controllers") " == *" $controller "* ]] || continue
    echo "+$controller" >"$1/cgroup.subtree_control" || die "cannot delegate the $controller controller below $1"
  done
}

make_cgroup() { # FOLDER
  local parent=${1%/*}
  mkdir -p "$1"
  if is_cgroup_v2; then
    delegate_controllers "$parent"
  elif [[ -f $1/cpuset.mems ]]; then # a new v1 cpuset is empty, and admits nobody
    cat "$parent/cpuset.cpus" >"$1/cpuset.cpus"
    cat "$parent/cpuset.mems" >"$1/cpuset.mems"
  fi
}

# On v1 the lab stays below its caller, and within the caller's limits. On v2 a cgroup that holds
# processes cannot delegate controllers, so the lab goes below the root, which is exempt.
create_lab_cgroups() {
  local name folder
  name=flexor-lab-$(cksum <<<"$LAB" | cut -d' ' -f1)
  if is_cgroup_v2; then echo /sys/fs/cgroup; else cgroups_of self; fi | sed "s|\$|/$name|" >"$LAB/cgroups"
  while read -r folder; do make_cgroup "$folder"; done <"$LAB/cgroups"
}

enter_new_cgroups() { # HOST
  local folder
  while read -r folder; do
    make_cgroup "$folder/$1"
    echo 0 >"$folder/$1/cgroup.procs"
  done <"$LAB/cgroups"
}

join_cgroups_of() { # PID
  local folder folders
  mapfile -t folders < <(cgroups_of "$1")
  for folder in "${folders[@]}"; do echo 0 >"$folder/cgroup.procs"; done
}

remove_cgroup_tree() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete; }

remove_cgroups() { # [HOST]
  local folder
  [[ -f $LAB/cgroups ]] || return 0
  while read -r folder; do wait_for 30 remove_cgroup_tree "$folder/${1:-}"; done <"$LAB/cgroups"
}

# Prints the controllers of each mounted hierarchy, or "unified".
mounted_hierarchies() {
  local controllers
  while IFS=: read -r _ controllers _; do
    [[ ! -f $(hierarchy_folder "$controllers")/cgroup.procs ]] || echo "${controllers:-unified}"
  done </proc/self/cgroup
}

mount_cgroups_v1() { # HIERARCHY...
  local hierarchy folder controller
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for hierarchy; do
    folder=/sys/fs/cgroup/${hierarchy#name=}
    mkdir "$folder"
    case $hierarchy in
      unified) mount -t cgroup2 cgroup2 "$folder" ;;
      name=*) mount -t cgroup -o "none,$hierarchy" cgroup "$folder" ;;
      *) mount -t cgroup -o "$hierarchy" cgroup "$folder" ;;
    esac
    [[ $hierarchy == *,* ]] || continue
    for controller in ${hierarchy//,/ }; do ln -s "$hierarchy" "/sys/fs/cgroup/$controller"; done
  done
  # Else systemd would mount the controllers that the machine leaves unused, which affects the machine.
  mount -o remount,ro /sys/fs/cgroup
}

# A node's root is no real root: it can delegate controllers only once PID 1 has left it.
mount_cgroups_v2() {
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init.scope
  echo 0 >/sys/fs/cgroup/init.scope/cgroup.procs
  delegate_controllers /sys/fs/cgroup
}
