apiVersion: v1
kind: ConfigMap
metadata:
  name: app
data:
  color: red
---
apiVersion: v1
kind: Secret
metadata:
  name: db
stringData:
  password: first
---
apiVersion: v1
kind: Pod
metadata:
  name: live
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: config, mountPath: /config}
  volumes:
  # No container mounts this one, so the kubelet skips it.
  - name: config-source
    projected:
      sources:
      - configMap: {name: app}
      - secret: {name: db}
  - name: config
    csi:
      driver: projected.flexor.dev
      readOnly: true
      volumeAttributes: {sourceVolume: config-source}
