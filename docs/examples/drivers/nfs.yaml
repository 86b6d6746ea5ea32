apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-nfs
provisioner: flex.flexor.dev
allowVolumeExpansion: true
mountOptions: [nfsvers=4.2]
parameters:
  flexor.dev/driver: flexor/nfs
  server: nfs.example
  share: /srv/export
  subDir: claims
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nfs
spec:
  storageClassName: example-nfs
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
# Files that exist already need a static volume.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-nfs-media
spec:
  storageClassName: flexor
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Gi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-nfs-media
    volumeAttributes:
      flexor.dev/driver: flexor/nfs
      server: nfs.example
      share: /srv/export
      subDir: media
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nfs-media
spec:
  storageClassName: flexor
  volumeName: example-nfs-media
  accessModes: [ReadOnlyMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: nfs
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: data, mountPath: /data}
    - {name: media, mountPath: /media}
  volumes:
  - name: data
    persistentVolumeClaim: {claimName: nfs}
  - name: media
    persistentVolumeClaim: {claimName: nfs-media, readOnly: true}
