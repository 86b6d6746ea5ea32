apiVersion: v1
kind: Secret
metadata:
  name: example-rclone
  namespace: flexor-system
stringData:
  rclone.conf: |
    [store]
    type = s3
    provider = Other
    endpoint = https://s3.example
    access_key_id = my-key-id
    secret_access_key = my-secret-key
---
# Provisioning happens before any pod is on the node, so the agents have to be allowed to read the Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: example-rclone
  namespace: flexor-system
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [example-rclone], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: example-rclone
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: example-rclone}
subjects:
- {kind: ServiceAccount, name: flexor-agent, namespace: flexor-system}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-rclone
provisioner: flex.flexor.dev
allowVolumeExpansion: true
mountOptions: [vfs-cache-max-size=2G]
parameters:
  flexor.dev/driver: flexor/rclone
  remote: store:my-bucket/claims
  csi.storage.k8s.io/provisioner-secret-name: example-rclone
  csi.storage.k8s.io/provisioner-secret-namespace: flexor-system
  csi.storage.k8s.io/node-publish-secret-name: example-rclone
  csi.storage.k8s.io/node-publish-secret-namespace: flexor-system
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rclone
spec:
  storageClassName: example-rclone
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
# Files that exist already need a static volume.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-rclone-media
spec:
  storageClassName: flexor
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Gi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-rclone-media
    nodePublishSecretRef: {name: example-rclone, namespace: flexor-system}
    volumeAttributes:
      flexor.dev/driver: flexor/rclone
      remote: store:my-bucket/media
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rclone-media
spec:
  storageClassName: flexor
  volumeName: example-rclone-media
  accessModes: [ReadOnlyMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rclone
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1
    command: [sleep, "86400"]
    volumeMounts:
    - {name: data, mountPath: /data}
    - {name: media, mountPath: /media}
  volumes:
  - name: data
    persistentVolumeClaim: {claimName: rclone}
  - name: media
    persistentVolumeClaim: {claimName: rclone-media, readOnly: true}
