# A FlexDriver with a source of each kind. The addresses and the hash are placeholders.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-sources
spec:
  driver: example/sources
  source:
    configMap: {name: share-driver, key: share}
  files:
  - name: wrapper
    source:
      script: |
        #!/bin/sh
        exec jq "$@"
  - name: jq
    source:
      http:
      - arch: amd64
        url: https://downloads.example/jq.tar.gz
        sha256: 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
        path: bin/jq
  - name: helper
    source:
      image: {reference: "registry.example/share-installer:1.2", path: /helper}
