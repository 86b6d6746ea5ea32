apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-loop
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  flexor.dev/driver: flexor/loop
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loop-class
spec:
  storageClassName: example-loop
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: loop-class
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
    persistentVolumeClaim: {claimName: loop-class}
