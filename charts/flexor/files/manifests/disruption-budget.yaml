# A drain needs a controller, which detaches the volumes of the pods that it evicts.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: flexor-controller
  namespace: flexor-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor-controller
