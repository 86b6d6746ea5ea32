#!/bin/sh
# flexor/lvm: a logical volume in one of the node's volume groups. Flexor formats and mounts it.
# Options: volumeGroup, thinPool (without it, volumes are thick).
set -eu
# shellcheck source-path=SCRIPTDIR source=common.sh
. flexor-common.sh
group=$(option volumeGroup) pool=$(option thinPool)
place=$group
[ -z "$pool" ] || place=$group/$pool
[ "$1" = capacity ] || volume=$group/$FLEXOR_VOLUME
# The first tag marks what this driver has made, and the second that it is complete.
own_tag=flexor.dev ready_tag=flexor.dev/ready
mebibyte=1048576
wipe_step=$((4096 * mebibyte))
read_fs_type
export LVM_SUPPRESS_FD_WARNINGS=1 LC_ALL=C
# In a root, the node's own filters and backups still have to apply.
[ ! -d "$FLEXOR_HOST/etc/lvm" ] || export LVM_SYSTEM_DIR="$FLEXOR_HOST/etc/lvm"

# The image's LVM may not use the node's list of devices by default, and would then even rename that file.
lvm() {
  [ -z "$FLEXOR_HOST" ] || [ ! -e "$FLEXOR_HOST/etc/lvm/devices/system.devices" ] || set -- "$@" --devicesfile system.devices
  command lvm "$@"
}

# A root has none of the node's kernel modules.
load_thin_module() {
  [ -z "$pool" ] || [ -z "$FLEXOR_HOST" ] || [ -d /sys/module/dm_thin_pool ] || chroot "$FLEXOR_HOST" modprobe dm_thin_pool ||
    fail "$FLEXOR_NODE cannot load the kernel module dm_thin_pool: install it, and have the node load it at boot"
}

is_name() { case $1 in '' | [-.]* | *[!A-Za-z0-9+_.-]*) return 1 ;; esac; }

has_group() {
  groups=$(lvm vgs --noheadings --options vg_name) || fail "LVM cannot list the volume groups"
  printf '%s\n' "$groups" | tr -d ' ' | grep -qxF "$group"
}

check_names() {
  flexor tool allow-options volumeGroup thinPool provisioned
  is_name "$group" || fail "volumeGroup is '$group': write the name of a volume group"
  [ -z "$pool" ] || is_name "$pool" || fail "thinPool is '$pool': write the name of a thin pool in $group, without the group"
}

no_group="$FLEXOR_NODE has no volume group $group: create it, or keep the class from this node with allowedTopologies"

check_options() {
  check_names
  has_group || fail "$no_group"
  load_thin_module
}

figures() { lvm "$@" --noheadings --nosuffix --units b --separator ' '; }

# Sets total and free, and for a pool also full, which is the higher percentage of its data and its metadata.
measure() {
  if [ -z "$pool" ]; then
    found=$(figures vgs --options vg_size,vg_free "$group")
    # shellcheck disable=SC2086
    set -- $found
    total=$1 free=$2 full=0
    return
  fi
  found=$(figures lvs --options lv_size,data_percent,metadata_percent "$group/$pool")
  # A pool that is not active shows no percentages.
  # shellcheck disable=SC2046
  set -- $(echo "$found" | sed 's/[.][0-9]*//g') 0 0
  total=$1 free=$(($1 - $1 * $2 / 100)) full=$(($2 > $3 ? $2 : $3))
}

# A pool reserves nothing, so this only keeps out what could never be written.
room() { echo $((full >= 95 || free < smallest ? 0 : free)); }

require_room() { # BYTES
  measure
  [ "$1" -le "$(room)" ] ||
    fail "$place has no room for $(($1 / mebibyte))Mi more, but only for $(($(room) / mebibyte))Mi: request less, or extend it"
}

# Sets bytes, layout and tags. bytes is empty if the volume does not exist.
inspect() {
  found=$(lvm lvs --noheadings --nosuffix --units b --separator ' ' --options lv_size,segtype,lv_tags \
    --select "lv_name=\"$FLEXOR_VOLUME\"" "$group")
  read -r bytes layout tags <<END || :
$found
END
}

has_tag() { case ,$tags, in *,"$1",*) ;; *) return 1 ;; esac; }

activate() { lvm lvchange --quiet --activate y --ignoreactivationskip "$1"; }

# LVM takes only whole sectors, and then rounds up to an extent.
wanted_size() { echo "$((((FLEXOR_SIZE < smallest ? smallest : FLEXOR_SIZE) + mebibyte - 1) / mebibyte))m"; }

grow() {
  [ "$bytes" -lt "$FLEXOR_SIZE" ] || return 0
  smallest=0
  require_room $((FLEXOR_SIZE - bytes))
  lvm lvextend --quiet --size "$(wanted_size)" "$volume"
}

zero() { blkdiscard --zeroout --offset "$1" --length "$2" "/dev/$volume"; } # OFFSET LENGTH

create() { lvm lvcreate --quiet --yes --name "$FLEXOR_VOLUME" --addtag $own_tag "$@"; }

pool_of() { lvm lvs --noheadings --options pool_lv "$1" 2>/dev/null | tr -d ' '; } # VOLUME

make_thin() {
  # A pool that does not zero would show this volume what deleted ones held.
  [ "$(lvm lvs --noheadings --binary --options zero "$group/$pool" | tr -d ' ')" != 0 ] ||
    fail "the thin pool $group/$pool does not zero new blocks: run lvchange --zero y $group/$pool on $FLEXOR_NODE"
  if [ -n "$bytes" ]; then
    :
  elif [ -n "$source" ]; then
    create --snapshot --setactivationskip n "$source"
  else
    create --virtualsize "$(wanted_size)" --thinpool "$group/$pool"
  fi
  inspect
  grow
}

make_thick() {
  [ -n "$bytes" ] || create --size "$(wanted_size)" --wipesignatures y "$group"
  inspect
  activate "$volume"
  # Flexor formats a device only if both of its ends are zero.
  zero 0 $mebibyte
  zero $((bytes - mebibyte)) $mebibyte
}

# Another tenant's volume will get these extents. A tag keeps the progress, so that a large volume outlasts a timeout.
wipe() {
  activate "$volume"
  wiped=$(printf '%s\n' "$tags" | tr , '\n' | sed -n 's|^flexor.dev/wiped=||p')
  [ -n "$wiped" ] || wiped=0
  while [ "$wiped" -lt "$bytes" ]; do
    step=$((bytes - wiped < wipe_step ? bytes - wiped : wipe_step))
    zero "$wiped" $step
    lvm lvchange --quiet --deltag "flexor.dev/wiped=$wiped" --addtag "flexor.dev/wiped=$((wiped + step))" "$volume"
    wiped=$((wiped + step))
  done
}

case $1 in
  provision | clone)
    check_options
    require_mkfs
    source=
    [ "$1" = provision ] || source=$group/$FLEXOR_SOURCE_VOLUME
    inspect
    # Only a thin pool can share the source's blocks.
    [ -z "$source" ] || { [ -n "$pool" ] && [ -z "$bytes" ] && [ "$(pool_of "$source")" = "$pool" ]; } || decline_clone
    [ -z "$bytes" ] || has_tag $own_tag || fail "$volume exists, and this driver has not made it: rename it"
    [ -n "$bytes" ] || [ -n "$source" ] || require_room "$FLEXOR_SIZE"
    if ! has_tag $ready_tag; then
      if [ -n "$pool" ]; then make_thin; else make_thick; fi
      lvm lvchange --quiet --addtag $ready_tag "$volume"
    fi
    echo provisioned=true >"$FLEXOR_OUTPUT"
    ;;
  capacity)
    check_names
    has_group || report_no_room "$no_group"
    [ -z "$pool" ] || lvm lvs "$group/$pool" >/dev/null 2>&1 || report_no_room "$FLEXOR_NODE has no thin pool $group/$pool: create it"
    measure
    printf 'free=%s\ntotal=%s\nused=%s\n' "$(room)" "$total" $((full > 0 ? total * full / 100 : total - free)) >"$FLEXOR_OUTPUT"
    state='nearly full'
    [ "$full" -lt 100 ] || state='full, so writes fail'
    [ "$full" -lt 80 ] || echo "warning=the thin pool $group/$pool is $state: extend it, or delete volumes" >>"$FLEXOR_OUTPUT"
    ;;
  attach)
    check_options
    activate "$volume"
    echo "device=/dev/$volume" >"$FLEXOR_OUTPUT"
    ;;
  expand)
    check_options
    inspect
    [ -n "$bytes" ] || fail "$FLEXOR_NODE does not have $volume: give the PersistentVolume a nodeAffinity for its node"
    grow
    ;;
  delete)
    if ! is_name "$group" || ! has_group; then
      # Without that output, this follows a provision that failed for the same reason.
      [ -z "$(option provisioned)" ] || fail "$FLEXOR_NODE has no volume group $group now: bring its disks back"
      exit 0
    fi
    inspect
    has_tag $own_tag || exit 0
    [ "$(lvm lvs --noheadings --binary --options lv_device_open "$volume" | tr -d ' ')" != 1 ] || fail "$volume is still open: end that use"
    if [ "$layout" = thin ]; then load_thin_module; else wipe; fi
    lvm lvremove --quiet --yes "$volume"
    ;;
esac
