apiVersion: v1
kind: Pod
metadata:
  name: git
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
    csi:
      driver: flex.flexor.dev
      volumeAttributes:
        flexor.dev/driver: flexor/git
        repository: https://git.example/site.git
        revision: main
        directory: .
