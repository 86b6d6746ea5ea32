apiVersion: v1
kind: Secret
metadata:
  name: example-smb
  namespace: flexor-system
stringData:
  username: my-user
  password: my-password
---
# Provisioning happens before any pod is on the node, so the agents have to be allowed to read the Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: example-smb
  namespace: flexor-system
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [example-smb], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: example-smb
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: example-smb}
subjects:
- {kind: ServiceAccount, name: flexor-agent, namespace: flexor-system}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: example-smb
provisioner: flex.flexor.dev
allowVolumeExpansion: true
mountOptions: [vers=3]
parameters:
  flexor.dev/driver: flexor/smb
  source: //smb.example/export
  subDir: claims
  csi.storage.k8s.io/provisioner-secret-name: example-smb
  csi.storage.k8s.io/provisioner-secret-namespace: flexor-system
  csi.storage.k8s.io/node-publish-secret-name: example-smb
  csi.storage.k8s.io/node-publish-secret-namespace: flexor-system
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: smb
spec:
  storageClassName: example-smb
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
# Files that exist already need a static volume.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: example-smb-media
spec:
  storageClassName: flexor
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Gi}
  csi:
    driver: flex.flexor.dev
    volumeHandle: example-smb-media
    nodePublishSecretRef: {name: example-smb, namespace: flexor-system}
    volumeAttributes:
      flexor.dev/driver: flexor/smb
      source: //smb.example/export
      subDir: media
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: smb-media
spec:
  storageClassName: flexor
  volumeName: example-smb-media
  accessModes: [ReadOnlyMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: smb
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
    persistentVolumeClaim: {claimName: smb}
  - name: media
    persistentVolumeClaim: {claimName: smb-media, readOnly: true}
