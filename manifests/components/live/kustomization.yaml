# Makes volumes live at admission, for pods and namespaces labelled flexor.dev/live=true. Kubernetes 1.36 and later.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- policy.yaml
- upkeep.yaml
- warnings.yaml
