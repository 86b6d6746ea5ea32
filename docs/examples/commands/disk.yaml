# A disk driver. It only provides a device, and Flexor formats, checks, mounts and grows that.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-disk
spec:
  driver: example/disk
  requires: [losetup, mkfs.ext4]
  commands:
    attach: |
      image=$FLEXOR_HOST/var/lib/$FLEXOR_VOLUME.img
      umask 077
      truncate --size ">$FLEXOR_SIZE" "$image"
      device=$(losetup --find --show --nooverlap "$image")
      echo "device=$device" >"$FLEXOR_OUTPUT"
    detach: losetup --noheadings --output NAME --associated "$FLEXOR_HOST/var/lib/$FLEXOR_VOLUME.img" | xargs -r losetup --detach
    expand: truncate --no-create --size ">$FLEXOR_SIZE" "$FLEXOR_HOST/var/lib/$FLEXOR_VOLUME.img"
---
# The image file is on one node. On a real cluster, give this volume a nodeAffinity.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-disk
spec:
  storageClassName: flexor
  accessModes: [ReadWriteOnce]
  capacity: {storage: 64Mi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-disk
    volumeAttributes: {flexor.dev/driver: example/disk}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: disk
spec:
  storageClassName: flexor
  volumeName: example-disk
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 64Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: disk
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
    persistentVolumeClaim: {claimName: disk}
