apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: flex.flexor.dev
  labels:
    # Without it, OpenShift allows inline volumes only in privileged namespaces.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
# The controller sets storageCapacity. Set here, it would stop all claims until the new controller runs.
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent, Ephemeral]
---
# For volumes on one node's own disk, and for shares. Their pods wait for no VolumeAttachment.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: mount.flexor.dev
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: projected.flexor.dev
  labels:
    # Without it, OpenShift allows inline volumes only in privileged namespaces.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral]
---
# The class of static volumes. A claim can grow only if it has a class that allows it.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: flexor
provisioner: kubernetes.io/no-provisioner
allowVolumeExpansion: true
reclaimPolicy: Retain
