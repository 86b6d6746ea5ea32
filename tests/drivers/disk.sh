# shellcheck shell=sh disable=SC2154 # follows common.sh
# Attaches an image file as a loop device, and leaves all mounting to its caller.
image_of() { echo "$home/$(option "$1" kubernetes.io/pvOrVolumeName).img"; }
device_of() { losetup --associated "$1" --noheadings --output NAME | head -n 1; }
holder_of() { cat "$1.node" 2>/dev/null; }
case $1 in
  init) ok '"capabilities":{"supportsMetrics":true}' ;;
  getvolumename) ok '"volumeName":"discarded"' ;;
  attach)
    image=$(image_of "$2")
    case $(holder_of "$image") in "" | "$3") ;; *) touch "$home/attached-twice"; fail "attached elsewhere" ;; esac
    [ -e "$image" ] || truncate -s "$(option "$2" size)" "$image"
    echo "$3" >"$image.node"
    [ -n "$(device_of "$image")" ] || try losetup --find "$image"
    ok "\"device\":\"$(device_of "$image")\""
    ;;
  isattached) if [ "$(holder_of "$(image_of "$2")")" = "$3" ]; then ok '"attached":true'; else ok '"attached":false'; fi ;;
  waitforattach) ok "\"device\":\"$2\"" ;;
  detach)
    [ "$(holder_of "$home/$2.img")" = "$3" ] || fail "not attached"
    device=$(device_of "$home/$2.img")
    [ -z "$device" ] || try losetup --detach "$device"
    rm "$home/$2.img.node"
    ok
    ;;
  expandvolume) try truncate -s "$4" "$(image_of "$2")"; ok ;;
esac
unsupported
