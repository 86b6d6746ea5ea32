# Runs the drivers of manifests/drivers in the image that the Dockerfile here builds, so that nodes need no tools.
# To name your own image, add to your kustomization:
#   images: [{name: flexor.invalid/driver-tools, newName: registry.example/driver-tools}]
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configurations:
- image-fields.yaml
patches:
- target: {kind: FlexDriver, name: flexor-(git|glusterfs|loop|block|local|lvm|nfs|smb|rclone)}
  patch: |-
    - op: add
      path: /spec/root
      value: {image: "flexor.invalid/driver-tools:0.3.0"}
