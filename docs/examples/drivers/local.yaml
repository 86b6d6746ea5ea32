apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-local
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  flexor.dev/driver: flexor/local
  # path: /mnt/disk/volumes
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: local
spec:
  storageClassName: example-local
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: local
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: data, mountPath: /data}
  volumes:
  - name: data
    persistentVolumeClaim: {claimName: local}
