# None is open to inline volumes, and none is given to the kubelet, since a native volume would bypass that.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-git
spec:
  driver: flexor/git
  commands:
    mount: flexor-git mount
    refresh: flexor-git refresh
    unmount: flexor-git unmount
  files:
  - {name: flexor-git, source: {configMap: {name: flexor-driver-scripts, key: git.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, git, setpriv, timeout]
  kubeletPlugin: None
  timeoutSeconds: 110
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-glusterfs
spec:
  driver: flexor/glusterfs
  commands:
    mount: flexor-glusterfs mount
    unmount: flexor-glusterfs unmount
  files:
  - {name: flexor-glusterfs, source: {configMap: {name: flexor-driver-scripts, key: glusterfs.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [findmnt, flexor, mount.glusterfs]
  kubeletPlugin: None
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-loop
spec:
  driver: flexor/loop
  topologyKey: kubernetes.io/hostname
  commands:
    provision: flexor-loop provision
    clone: flexor-loop clone
    delete: flexor-loop delete
    capacity: flexor-loop capacity
    attach: flexor-loop attach
    detach: flexor-loop detach
    expand: flexor-loop expand
  files:
  - {name: flexor-loop, source: {configMap: {name: flexor-driver-scripts, key: loop.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, losetup, flock, blkid, mkfs.ext4]
  kubeletPlugin: None
  atomicClone: true
  # To reserve a large image takes time on some filesystems.
  timeoutSeconds: 600
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-block
spec:
  driver: flexor/block
  commands:
    attach: flexor-block
  files:
  - {name: flexor-block, source: {configMap: {name: flexor-driver-scripts, key: block.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [blkid, flexor, mkfs.ext4]
  kubeletPlugin: None
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-local
spec:
  driver: flexor/local
  topologyKey: kubernetes.io/hostname
  commands:
    provision: flexor-local provision
    mount: flexor-local mount
    expand: flexor-local expand
    capacity: flexor-local capacity
    delete: flexor-local delete
  files:
  - {name: flexor-local, source: {configMap: {name: flexor-driver-scripts, key: local.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, mount]
  kubeletPlugin: None
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-lvm
spec:
  driver: flexor/lvm
  topologyKey: kubernetes.io/hostname
  commands:
    provision: flexor-lvm provision
    clone: flexor-lvm clone
    attach: flexor-lvm attach
    expand: flexor-lvm expand
    delete: flexor-lvm delete
    capacity: flexor-lvm capacity
  files:
  - {name: flexor-lvm, source: {configMap: {name: flexor-driver-scripts, key: lvm.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, lvm, blkdiscard, blockdev, blkid, mkfs.ext4]
  kubeletPlugin: None
  atomicClone: true
  # delete wipes a thick volume.
  timeoutSeconds: 3600
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-nfs
spec:
  driver: flexor/nfs
  commands:
    provision: flexor-nfs provision
    mount: flexor-nfs mount
    delete: flexor-nfs delete
    expand: "true"
  files:
  - {name: flexor-nfs, source: {configMap: {name: flexor-driver-scripts, key: nfs.sh}}}
  - {name: flexor-share.sh, source: {configMap: {name: flexor-driver-scripts, key: share.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, mount.nfs, timeout, unshare]
  kubeletPlugin: None
  # delete removes the claim's files one by one.
  timeoutSeconds: 600
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-smb
spec:
  driver: flexor/smb
  commands:
    # The mount gives the files to a pod's fsGroup, so Flexor need not visit them.
    probe: echo fsGroup=false >"$FLEXOR_OUTPUT"
    provision: flexor-smb provision
    mount: flexor-smb mount
    refresh: flexor-smb refresh
    delete: flexor-smb delete
    expand: "true"
  files:
  - {name: flexor-smb, source: {configMap: {name: flexor-driver-scripts, key: smb.sh}}}
  - {name: flexor-share.sh, source: {configMap: {name: flexor-driver-scripts, key: share.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [flexor, mount.cifs, timeout, unshare]
  kubeletPlugin: None
  # delete removes the claim's files one by one.
  timeoutSeconds: 600
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-rclone
spec:
  driver: flexor/rclone
  commands:
    probe: flexor-rclone probe
    provision: flexor-rclone provision
    mount: flexor-rclone mount
    refresh: flexor-rclone refresh
    unmount: flexor-rclone unmount
    delete: flexor-rclone delete
    expand: "true"
  files:
  - {name: flexor-rclone, source: {configMap: {name: flexor-driver-scripts, key: rclone.sh}}}
  - {name: flexor-rclone-cache.sh, source: {configMap: {name: flexor-driver-scripts, key: rclone-cache.sh}}}
  - {name: flexor-share.sh, source: {configMap: {name: flexor-driver-scripts, key: share.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [awk, cmp, curl, flexor, fusermount3, mkfifo, rclone, timeout]
  kubeletPlugin: None
  timeoutSeconds: 110
