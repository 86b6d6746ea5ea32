# This lets kustomize's `images` change a FlexDriver's root.
images:
- {kind: FlexDriver, path: spec/root/image}
