# A whole driver. It gives each pod a scratch tmpfs with a greeting in it, and needs nothing on the nodes.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-greeting
spec:
  driver: example/greeting
  root: {image: "busybox:1"}
  commands:
    mount: |
      mount -t tmpfs -o size=16m,nodev,nosuid tmpfs "$FLEXOR_DIR"
      printf '%s\n' "${OPT_greeting-hello}" >"$FLEXOR_DIR/greeting"
  # Pods may declare its volumes themselves, also as a native flexVolume.
  inlineVolumes: {namespaceSelector: {}, allowedOptions: [greeting]}
  kubeletPlugin: Supervised
