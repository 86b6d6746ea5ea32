# shellcheck shell=sh
# Looks after the files in rclone's cache that are not uploaded yet. flexor/rclone reads this file.
#
# A cached file has only the ranges that were read or written, which its metadata lists. rclone fetches the others before
# an upload. But if it resumes a cache and cannot look the object up, it uploads zeros in their place. So it is only ever
# given whole files to resume.
cache=$FLEXOR_STATE/cache
# A fetch of this size ends within a call, so a large file gets further with each try.
fetch_bytes=67108864

# Prints each name, with a NUL after it. A file counts unless its metadata can be read and says that it is clean.
list_unsent() {
  [ -e "$cache/vfs" ] && [ "$FLEXOR_READ_ONLY" = false ] || return 0
  (cd "$cache/vfsMeta" && { grep -rLZ '"Dirty": false' || [ $? = 1 ]; })
}

has_unsent_files() { [ -n "$({ list_unsent || echo unreadable; } 2>/dev/null | tr -d '\0')" ]; }

# Prints the position and the size of each range.
ranges_in() { # METADATA
  awk '/"Pos":/ { start = $2 + 0; next } /"Size":/ && start != "" { printf "%.0f %.0f\n", start, $2; start = "" }' "$1"
}

whole_up_to() { ranges_in "$1" | awk '$1 == 0 { end = $2 } END { printf "%.0f", end }'; } # METADATA

# Prints 0 for a field that is absent or empty. A fingerprint begins with the size of the stored object.
number_in() { # METADATA FIELD
  awk -v field="\t\"$2\":" 'index($0, field) == 1 { sub(/"/, "", $2); number = $2 + 0 } END { printf "%.0f", number }' "$1"
}

# Writes the metadata of an unsent file that has all bytes up to END, and the ranges on stdin.
write_metadata() { # METADATA END SIZE FINGERPRINT_LINE
  FINGERPRINT=$4 awk -v whole="$2" -v size="$3" -v time="$(date -u +%FT%TZ)" '
    function range(start, bytes) { return sprintf("\t\t{\n\t\t\t\"Pos\": %.0f,\n\t\t\t\"Size\": %.0f\n\t\t}", start, bytes) }
    $1 > whole + 0 { others = others ",\n" range($1, $2); next }
    $1 + $2 > whole + 0 { whole = $1 + $2 }
    END {
      printf "{\n\t\"ModTime\": \"%s\",\n\t\"ATime\": \"%s\",\n\t\"Size\": %.0f,\n", time, time, size
      printf "\t\"Rs\": [\n%s%s\n\t],\n%s\n\t\"Dirty\": true\n}\n", range(0, whole), others, ENVIRON["FINGERPRINT"]
    }' >"$cache/metadata"
  sync "$cache/metadata"
  mv "$cache/metadata" "$1"
}

# A file that cannot be made whole is uploaded under another name, so both its bytes and the stored ones survive.
send_beside() { # NAME
  aside=$1.recovered-$(date -u +%Y%m%dT%H%M%SZ)
  [ "$(basename "$aside" | wc -c)" -le 255 ] || aside=$(dirname "$1")/$(printf %s "$1" | sha256sum | cut -c 1-32).recovered-$(date +%s)
  write_metadata "$cache/vfsMeta/$aside" "$size" "$size" '' </dev/null
  mv "$cache/vfs/$1" "$cache/vfs/$aside"
  rm "$cache/vfsMeta/$1"
}

# Whether the file has only zeros in the range, after any bytes that an interrupted download has put there.
is_unwritten() { # FILE START COUNT
  at=$(LC_ALL=C cmp -n "$3" -i "$2:0" "$1" "$cache/part" | sed 's/.* differ: [a-z]* \([0-9]*\).*/\1/')
  [ -z "$at" ] || cmp -s -n $(($3 - at + 1)) -i "$(($2 + at - 1)):0" "$1" /dev/zero
}

# Fetches the missing ranges of an unsent file from the object that it will replace.
make_whole() { # NAME
  metadata=$cache/vfsMeta/$1 file=$cache/vfs/$1 object=$(printf %s "$1" | sed '1s|^[^/]*/|remote:|')
  [ -f "$file" ] || { rm "$metadata"; return; }
  size=$(stat --format %s "$file")
  grep -q '"Dirty": true' "$metadata" || { send_beside "$1"; return; }
  stored=$(number_in "$metadata" Fingerprint) fingerprint=$(grep '"Fingerprint":' "$metadata" || :)
  # No object has bytes that this file could replace.
  [ "$stored" != 0 ] || return 0
  recorded=$(number_in "$metadata" Size)
  # A power cut has shortened the file; or it was truncated, and was still being written again.
  if { [ ! -e ..resumed ] && [ "$size" -lt "$recorded" ]; } || { [ "$recorded" -lt "$stored" ] && [ "$size" -gt "$recorded" ]; }; then
    send_beside "$1"
    return
  fi
  end=$((stored < size ? stored : size)) found=
  while :; do
    start=$(whole_up_to "$metadata")
    [ "$start" -lt $end ] || break
    next=$(ranges_in "$metadata" | awk -v end=$end '$1 > 0 && $1 < end + 0 { end = $1 } END { printf "%.0f", end }')
    count=$((next - start < fetch_bytes ? next - start : fetch_bytes))
    [ -n "$found" ] || found=$(read_remote lsf --files-only --format s "$object")
    [ "$found" = "$stored" ] || { send_beside "$1"; return; }
    read_remote cat --offset "$start" --count $count "$object" >"$cache/part"
    [ "$(stat --format %s "$cache/part")" = $count ] || fail "the server gave only a part of a file that waits for its upload"
    # The metadata lacks the last writes to a file that was open when the daemon died.
    is_unwritten "$file" "$start" $count || { send_beside "$1"; return; }
    dd if="$cache/part" of="$file" bs=1M seek="$start" oflag=seek_bytes conv=notrunc,fsync status=none
    ranges_in "$metadata" | write_metadata "$metadata" $((start + count)) "$size" "$fingerprint"
  done
  # After a power cut, the metadata can list ranges that never reached the disk. Those read as blocks of zeros.
  if [ ! -e ..resumed ]; then
    cp --sparse=always --reflink=never "$file" "$cache/part"
    [ $(($(stat --format '%b * %B' "$cache/part"))) -ge "$size" ] || { send_beside "$1"; return; }
  fi
  write_metadata "$metadata" "$size" "$size" "$fingerprint" </dev/null
}

# The mark is in memory, so it shows that the node has not lost its page cache since the last daemon started.
prepare_cache() {
  list_unsent >..unsent || fail "rclone's cache in $cache cannot be read: check the node's disk"
  # A clean file may have lost ranges too, which its next change would upload.
  if [ ! -e ..resumed ] && [ -e "$cache/vfs" ]; then
    (cd "$cache/vfsMeta" && { grep -rlZ '"Dirty": false' || [ $? = 1 ]; }) >..clean
    for tree in vfs vfsMeta; do (cd "$cache/$tree" && xargs -0r rm -f --) <..clean; done
  fi
  xargs -0r "$0" make-whole <..unsent
  rm -f "$cache/part"
  touch ..resumed
}

is_whole() { # NAME
  stored=$(number_in "$cache/vfsMeta/$1" Fingerprint) size=$(stat --format %s "$cache/vfs/$1")
  [ "$(whole_up_to "$cache/vfsMeta/$1")" -ge $((stored < size ? stored : size)) ]
}

# If rclone cannot fetch the missing ranges when a file is closed, it never uploads that file, and discards it at the next
# open. So the daemon is ended at the first such error. Flexor heals the mount once the ranges can be fetched.
guard_daemon() { # PID, and its log on stdin
  while IFS= read -r line; do
    case $line in *'vfs cache: failed to download'*)
      kill -STOP "$1" 2>/dev/null || continue
      if list_unsent | xargs -0r "$0" is-whole; then kill -CONT "$1"; else kill -KILL "$1"; fi ;;
    esac
    printf '%s\n' "$line"
  done
}
