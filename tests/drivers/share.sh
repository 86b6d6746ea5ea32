# shellcheck shell=sh disable=SC2154 # follows common.sh
# Mounts an NFS or CIFS share with the node's own mount helper, as most flex drivers in use do.
secret() { option "$1" "kubernetes.io/secret/$2" | base64 -d; }
case $1 in
  init) ok '"capabilities":{"attach":false,"fsGroup":false,"supportsMetrics":true}' ;;
  mount)
    USER=$(secret "$3" username) PASSWD=$(secret "$3" password)
    export USER PASSWD
    try mount -t "$(option "$3" type)" -o "$(option "$3" options)" "$(option "$3" source)" "$2"
    ok
    ;;
  unmount) try umount "$2"; ok ;;
esac
unsupported
