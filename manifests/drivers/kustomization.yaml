# Ready-made drivers: see docs/reference/ready-made-drivers.md. A node that lacks a driver's commands says so in its status.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- drivers.yaml
configMapGenerator:
- name: flexor-driver-scripts
  namespace: flexor-system
  files: [common.sh, git.sh, glusterfs.sh, loop.sh, block.sh, local.sh, lvm.sh, share.sh, nfs.sh, smb.sh, rclone.sh, rclone-cache.sh]
  options:
    disableNameSuffixHash: true
    annotations:
      kustomize.toolkit.fluxcd.io/substitute: disabled
