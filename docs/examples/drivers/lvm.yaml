apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-lvm
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
# Name a label that your nodes with the volume group have from their start.
allowedTopologies:
- matchLabelExpressions: [{key: example.com/has-lvm, values: ["true"]}]
parameters:
  flexor.dev/driver: flexor/lvm
  volumeGroup: example-group
  # thinPool: pool
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lvm
spec:
  storageClassName: example-lvm
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: lvm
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
    persistentVolumeClaim: {claimName: lvm}
