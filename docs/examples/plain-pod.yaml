# A pod that knows nothing of Flexor. A label on its namespace makes its volume live.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  level: info
---
apiVersion: v1
kind: Pod
metadata:
  name: plain
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: settings, mountPath: /settings}
  volumes:
  - name: settings
    configMap: {name: settings}
