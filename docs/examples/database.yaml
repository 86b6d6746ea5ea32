# A StatefulSet whose pods each get a folder on their node, from the ready-made driver flexor/local.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: node-local
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  flexor.dev/driver: flexor/local
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: busybox:1
        command: [sleep, "86400"]
        volumeMounts:
        - {name: data, mountPath: /data}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      storageClassName: node-local
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 1Gi}}
