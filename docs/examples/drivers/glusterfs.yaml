apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-glusterfs
spec:
  storageClassName: flexor
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-glusterfs
    volumeAttributes:
      flexor.dev/driver: flexor/glusterfs
      servers: gluster1.example,gluster2.example
      volume: media
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: glusterfs
spec:
  storageClassName: flexor
  volumeName: example-glusterfs
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: glusterfs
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
    persistentVolumeClaim: {claimName: glusterfs}
