# A snapshot of the first claim of statefulset.yaml. The cluster needs the snapshot CRDs and the snapshot-controller.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: beside-source}
driver: mount.flexor.dev
deletionPolicy: Delete
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: monday}
spec:
  volumeSnapshotClassName: beside-source
  source: {persistentVolumeClaimName: data-web-0}
