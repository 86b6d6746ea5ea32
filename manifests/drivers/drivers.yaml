# None is given to the kubelet, since a native volume would bypass inlineVolumes.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-git
spec:
  driver: flexor/git
  commands:
    mount: flexor-git mount
    unmount: flexor-git unmount
  files:
  - {name: flexor-git, source: {configMap: {name: flexor-driver-scripts, key: git.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [git, setpriv, timeout]
  kubeletPlugin: None
  timeoutSeconds: 110
  inlineVolumes:
    namespaceSelector: {}
    allowedOptions: [repository, revision, directory]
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
  requires: [mount.glusterfs, findmnt]
  kubeletPlugin: None
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-loop
spec:
  driver: flexor/loop
  commands:
    attach: flexor-loop attach
    detach: flexor-loop detach
    expand: flexor-loop expand
  files:
  - {name: flexor-loop, source: {configMap: {name: flexor-driver-scripts, key: loop.sh}}}
  - {name: flexor-common.sh, source: {configMap: {name: flexor-driver-scripts, key: common.sh}}}
  requires: [awk, losetup, flock, blkid, mkfs.ext4]
  kubeletPlugin: None
  inlineVolumes:
    namespaceSelector: {}
    allowedOptions: [size, image]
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
  requires: [blkid, mkfs.ext4]
  kubeletPlugin: None
