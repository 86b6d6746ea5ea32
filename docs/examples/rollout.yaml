# A driver whose new revisions must mount a test volume before they serve pods.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-cache
spec:
  driver: example/cache
  commands:
    mount: mount -t tmpfs -o size=16m tmpfs "$FLEXOR_DIR"
  rollout:
    maxUnavailable: 1
    testVolume: {options: {}}
