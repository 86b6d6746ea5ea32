# shellcheck shell=sh disable=SC2154 # follows common.sh
# Binds a folder of the same filesystem. Like many real drivers, it fails when a call is repeated.
case $1 in
  init) ok '"capabilities":{"attach":false,"supportsMetrics":true}' ;;
  mount) ! mountpoint -q "$2" || fail "already mounted"; try mount --bind "$home/data" "$2"; ok ;;
  unmount) try umount "$2"; ok ;;
esac
unsupported
