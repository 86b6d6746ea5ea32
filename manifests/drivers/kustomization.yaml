# Ready-made drivers: see docs/ready-made-drivers.md. A node that lacks a driver's commands says so in its status.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- drivers.yaml
configMapGenerator:
- name: flexor-drivers
  namespace: flexor-system
  files: [git.sh, glusterfs.sh, loop.sh, block.sh]
  options:
    disableNameSuffixHash: true
    annotations:
      kustomize.toolkit.fluxcd.io/substitute: disabled
