# A FUSE driver. Each namespace gets a folder of the node, in which every file seems to belong to one user.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-fuse
spec:
  driver: example/fuse
  requires: [bindfs]
  commands:
    mount: |
      case $OPT_user in '' | *[!0-9]*) echo "user is '$OPT_user': write a number"; exit 1 ;; esac
      folder=$FLEXOR_HOST/srv/teams/$FLEXOR_NAMESPACE
      install -d -m 700 "$FLEXOR_HOST/srv/teams"
      mkdir -p "$folder"
      exec bindfs -f --force-user="$OPT_user" "$folder" "$FLEXOR_DIR"
  inlineVolumes: {namespaceSelector: {}, allowedOptions: [user]}
---
apiVersion: v1
kind: Pod
metadata:
  name: fuse
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: team, mountPath: /team}
  volumes:
  - name: team
    csi:
      driver: flex.flexor.dev
      volumeAttributes: {flexor.dev/driver: example/fuse, user: "1234"}
