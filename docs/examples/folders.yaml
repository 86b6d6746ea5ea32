apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-folders
spec:
  driver: example/folders
  topologyKey: kubernetes.io/hostname
  commands:
    provision: mkdir -p -m 777 "/var/lib/folders/$FLEXOR_VOLUME"
    mount: mount --bind "/var/lib/folders/$FLEXOR_VOLUME" "$FLEXOR_DIR"
    delete: rm -rf --one-file-system "/var/lib/folders/$FLEXOR_VOLUME"
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: folders
provisioner: flex.flexor.dev
volumeBindingMode: WaitForFirstConsumer
parameters:
  flexor.dev/driver: example/folders
