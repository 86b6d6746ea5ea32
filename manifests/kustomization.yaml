apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../crds
- namespace.yaml
- quota.yaml
- storage.yaml
- agent-rbac.yaml
- agent-confinement.yaml
- agent.yaml
- controller-rbac.yaml
- provisioner-rbac.yaml
- controller.yaml
- disruption-budget.yaml
- view-rbac.yaml
images:
- name: flexor
  # Name your own. No registry can have this name, so nodes never pull a stranger's image and run it as root.
  newName: flexor.invalid/flexor
  newTag: 0.3.0
