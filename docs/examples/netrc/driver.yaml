apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-netrc
spec:
  driver: example/netrc
  source:
    configMap: {name: example-netrc}
  requires: [jq, base64, mountpoint]
  kubeletPlugin: None
  inlineVolumes:
    namespaceSelector: {}
    allowedOptions: [host]
