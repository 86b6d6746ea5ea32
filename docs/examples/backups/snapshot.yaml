apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: before-upgrade
spec:
  volumeSnapshotClassName: off-node
  source:
    persistentVolumeClaimName: data
