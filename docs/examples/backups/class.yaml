apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: off-node
driver: mount.flexor.dev
deletionPolicy: Delete
parameters:
  flexor.dev/storage-class: example-nfs
