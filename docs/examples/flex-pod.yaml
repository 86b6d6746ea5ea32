# The same driver twice: called by the kubelet, and by Flexor through CSI.
apiVersion: v1
kind: Pod
metadata:
  name: flex
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: native, mountPath: /native}
    - {name: csi, mountPath: /csi}
  volumes:
  - name: native
    flexVolume:
      driver: example/greeting
      options: {greeting: mounted for the kubelet}
  - name: csi
    csi:
      driver: flex.flexor.dev
      volumeAttributes: {flexor.dev/driver: example/greeting, greeting: mounted through CSI}
