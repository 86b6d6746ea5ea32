apiVersion: v1
kind: Secret
metadata:
  name: netrc
stringData: {user: ci, password: example}
---
apiVersion: v1
kind: Pod
metadata:
  name: netrc
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: home, mountPath: /home}
  volumes:
  - name: home
    csi:
      driver: flex.flexor.dev
      readOnly: true
      volumeAttributes: {flexor.dev/driver: example/netrc, host: git.example}
      nodePublishSecretRef: {name: netrc}
