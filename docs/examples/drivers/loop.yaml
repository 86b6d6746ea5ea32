apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-loop
spec:
  storageClassName: flexor
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  # The image is made on the first pod's node, and the volume fails on any other. To keep its pods there, add:
  # nodeAffinity:
  #   required:
  #     nodeSelectorTerms:
  #     - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [NODE]}]
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-loop
    volumeAttributes:
      flexor.dev/driver: flexor/loop
      size: 1Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loop
spec:
  storageClassName: flexor
  volumeName: example-loop
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: loop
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
    persistentVolumeClaim: {claimName: loop}
