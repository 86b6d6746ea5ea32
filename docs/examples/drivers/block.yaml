apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-block
spec:
  storageClassName: flexor
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-block
    volumeAttributes:
      flexor.dev/driver: flexor/block
      ebsVolumeID: vol-0123456789abcdef0
  nodeAffinity:
    required:
      nodeSelectorTerms:
      - matchExpressions:
        - {key: kubernetes.io/hostname, operator: In, values: [node1]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: block
spec:
  storageClassName: flexor
  volumeName: example-block
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: block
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
    persistentVolumeClaim: {claimName: block}
