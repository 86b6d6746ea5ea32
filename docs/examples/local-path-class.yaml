# Takes the place of local-path-provisioner's class, so that no claim template has to change.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local-path
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  flexor.dev/driver: flexor/local
  path: /opt/local-path-provisioner
  flexor.dev/ignore-fs-group: "true"
  flexor.dev/keep-deleted-seconds: "0"
