# A pod that cannot start, because its volume names a folder that no node has.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-reports
spec:
  driver: example/reports
  commands:
    mount: |
      case $OPT_year in '' | *[!0-9]*) echo "year is '$OPT_year': write a number"; exit 1 ;; esac
      mount --bind "/srv/reports/$OPT_year" "$FLEXOR_DIR"
  inlineVolumes: {namespaceSelector: {}, allowedOptions: [year]}
---
apiVersion: v1
kind: Pod
metadata:
  name: reports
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
      volumeAttributes: {flexor.dev/driver: example/reports, year: "1999"}
