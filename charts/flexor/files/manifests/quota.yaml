# GKE admits pods of these classes only in a namespace that has a quota for them. The number is meant to limit nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: flexor-critical-pods
  namespace: flexor-system
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values: [system-node-critical, system-cluster-critical]
