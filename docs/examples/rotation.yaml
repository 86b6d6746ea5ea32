# One Secret that reaches a pod in two ways: as a live volume, and through a driver.
apiVersion: v1
kind: Secret
metadata:
  name: api
stringData:
  token: first
---
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-header
spec:
  driver: example/header
  commands:
    mount: |
      mount -t tmpfs -o size=1m tmpfs "$FLEXOR_DIR"
      sed 's/^/Bearer /' "$FLEXOR_SECRETS/token" >"$FLEXOR_DIR/header"
    refresh: |
      sed 's/^/Bearer /' "$FLEXOR_SECRETS/token" >"$FLEXOR_DIR/next"
      mv "$FLEXOR_DIR/next" "$FLEXOR_DIR/header"
  inlineVolumes: {namespaceSelector: {}}
---
apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sh, -c, 'trap "echo reloaded" HUP; while :; do sleep 86400 & wait; done']
    volumeMounts:
    - {name: secret, mountPath: /secret}
    - {name: login, mountPath: /login}
  volumes:
  - name: secret-source
    secret: {secretName: api}
  - name: secret
    csi:
      driver: projected.flexor.dev
      readOnly: true
      volumeAttributes: {sourceVolume: secret-source, signal: SIGHUP}
  - name: login
    csi:
      driver: flex.flexor.dev
      readOnly: true
      volumeAttributes: {flexor.dev/driver: example/header}
      nodePublishSecretRef: {name: api}
