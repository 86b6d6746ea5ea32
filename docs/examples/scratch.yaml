apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata: {name: scratch}
spec:
  driver: example/scratch
  topologyKey: kubernetes.io/hostname
  commands:
    provision: install -d -m 700 /srv/scratch && mkdir -p -m 777 "/srv/scratch/$FLEXOR_VOLUME"
    mount: mount --bind "/srv/scratch/$FLEXOR_VOLUME" "$FLEXOR_DIR"
    delete: rm -rf --one-file-system "/srv/scratch/$FLEXOR_VOLUME"
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: scratch}
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
parameters: {flexor.dev/driver: example/scratch}
