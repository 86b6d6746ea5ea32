# shellcheck shell=bash
# Loop devices belong to the whole machine, so the lab has to tell its own from the rest.
# A backing file's path depends on who opened it; its device and inode do not.

loop_devices() { losetup --list --noheadings --output NAME,BACK-MAJ:MIN,BACK-INO,BACK-FILE; }
detach_loop() { losetup --detach "$1" || say "could not detach $1"; }
filesystems_of() { cut -d' ' -f3 "/proc/$1/mountinfo" | sort -u; }

# As MAJOR:MINOR, which stat itself prints only since coreutils 9.
lab_device() {
  local device
  device=$(stat --format %d "$LAB")
  echo "$((device >> 8 & 0xfff)):$((device & 0xff | device >> 12 & 0xfff00))"
}

# Notes the filesystems that only this host has mounted, and the loop devices as they are before it halts.
note_private_filesystems() { # HOST PID
  comm -23 <(filesystems_of "$2") <(filesystems_of self) >"$LAB/$1/private-filesystems"
  loop_devices >"$LAB/$1/loops-before-halt"
}

# Detaches the devices whose files nobody can reach once the host is gone: files on its private
# filesystems, and deleted files whose path changed because the host's mounts went away.
detach_loops_lost_with() { # HOST
  local name device inode path path_now
  while read -r name device inode path; do
    path_now=$(cat "/sys/block/${name#/dev/}/loop/backing_file" 2>/dev/null) || continue
    [[ $(losetup --noheadings --raw --output BACK-INO "$name") == "$inode" ]] || continue
    if grep -qxF "$device" "$LAB/$1/private-filesystems"; then
      detach_loop "$name"
    elif [[ $device == "$(lab_device)" && $path == *' (deleted)' && $path_now != "$path" ]]; then
      detach_loop "$name"
    fi
  done <"$LAB/$1/loops-before-halt"
}

detach_lab_loops() {
  local name device inode path
  while read -r name device inode path; do
    [[ $device == "$(lab_device)" ]] || continue
    if [[ $path == "$LAB"/* || -n $(find "$LAB" -xdev -inum "$inode" -print -quit) ]]; then
      detach_loop "$name"
    fi
  done < <(loop_devices)
}
