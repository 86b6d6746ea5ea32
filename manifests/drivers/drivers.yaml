# None is given to the kubelet, since a native volume would bypass inlineVolumes.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-git
spec:
  driver: flexor/git
  source: {configMap: {name: flexor-drivers, key: git.sh}}
  requires: [jq, git, setpriv, timeout]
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
  source: {configMap: {name: flexor-drivers, key: glusterfs.sh}}
  requires: [jq, mount.glusterfs, findmnt]
  kubeletPlugin: None
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: flexor-loop
spec:
  driver: flexor/loop
  source: {configMap: {name: flexor-drivers, key: loop.sh}}
  requires: [jq, losetup, flock, blkid, mkfs.ext4]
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
  source: {configMap: {name: flexor-drivers, key: block.sh}}
  requires: [jq, blkid, mkfs.ext4]
  kubeletPlugin: None
