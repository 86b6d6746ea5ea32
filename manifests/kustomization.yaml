apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../crds
- namespace.yaml
- storage.yaml
- agent-rbac.yaml
- agent-confinement.yaml
- agent.yaml
- controller-rbac.yaml
- controller.yaml
images:
- name: flexor
  newName: flexor.dev/flexor
  newTag: 0.1.0
