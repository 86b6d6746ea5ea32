# With these values the chart gives what `kubectl apply -k manifests` does, apart from the Namespace.

image:
  # Name your own: no registry can have this name.
  repository: flexor.invalid/flexor
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., which then decides.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For every object of the chart, and for the pods.
commonLabels: {}
commonAnnotations: {}

# Paths on the nodes. Empty: found from the running kubelet.
kubelet:
  root: ""
  pluginDir: ""
  kubeconfig: ""
# Empty: /var/lib/flexor. Programs must be able to run from it. Move it only while no node has a Flexor volume.
stateDir: ""

# Who reads pods and their content: node, or service-account, with which every agent can read every Secret.
identity: node
# Which volumes to serve: all, flex or live.
serve: all

live:
  # Makes volumes live for pods and namespaces labelled flexor.dev/live=true.
  policy: false
  # v1 or v1beta1. Empty: v1beta1 if that is all that the cluster has, else v1.
  policyVersion: ""
  # The cap of each volume. Empty: 16Mi.
  volumeSize: ""
  # The memory of all of a node's live volumes. Empty: a quarter of the node's. At most half of the agent's limit.
  memory: ""

# The ready-made drivers: block, git, glusterfs, local, loop, lvm, nfs, rclone and smb. Each field under `spec` replaces
# that field of the FlexDriver.
#   local: {enabled: true}
#   lvm: {enabled: true, spec: {nodeSelector: {matchLabels: {disks: lvm}}}}
drivers: {}
driverTools:
  # The image of manifests/components/driver-tools, in which those drivers then run. Empty: they use the nodes' tools.
  image: ""
  pullSecret: ""

# StorageClasses, by name. Each may also have default, mountOptions, reclaimPolicy, allowedTopologies,
# volumeBindingMode (WaitForFirstConsumer) and allowVolumeExpansion (true).
#   local: {driver: flexor/local, default: true}
#   shared: {driver: flexor/nfs, parameters: {server: nfs.example, share: /srv/export}}
storageClasses: {}

# A default VolumeSnapshotClass for each of the two CSIDriver names. The cluster needs the snapshot CRDs.
snapshotClasses:
  enabled: false
  deletionPolicy: Delete
  # Such as flexor.dev/storage-class.
  parameters: {}

metrics:
  # Opens the agent's metrics on every address of each node, and annotates the pods for Prometheus.
  expose: false
  # These two need the Prometheus Operator. Set the labels that its Prometheus selects.
  podMonitor: {enabled: false, interval: "", labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

log:
  level: info
  # text or json.
  format: text

agent:
  # For the probes and the metrics, on the host's network.
  port: 9847
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  tolerations:
  - operator: Exists
  nodeSelector:
    kubernetes.io/os: linux
  # Empty: every node but virtual ones.
  affinity: {}
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  # Such as HTTPS_PROXY.
  extraEnv: []
  extraArgs: []

controller:
  replicas: 2
  # The key of the taint that it lifts from ready nodes, and tolerates. Empty: flexor.dev/not-ready.
  startupTaint: ""
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}
  tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  - {key: CriticalAddonsOnly, operator: Exists}
  nodeSelector:
    kubernetes.io/os: linux
  # Empty: the replicas prefer different nodes.
  affinity: {}
  # One that has no labelSelector selects the controller's pods.
  topologySpreadConstraints: []
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraArgs: []
