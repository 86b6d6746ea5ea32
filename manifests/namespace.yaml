apiVersion: v1
kind: Namespace
metadata:
  name: flexor-system
  labels:
    # The agent is privileged, and shares the host's processes and network.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
  annotations:
    # Pruning it would take the agents away from volumes that still need them.
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
