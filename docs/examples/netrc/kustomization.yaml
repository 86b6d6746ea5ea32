apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- driver.yaml
- pod.yaml
configMapGenerator:
- name: example-netrc
  namespace: flexor-system
  files: [netrc.sh]
  options: {disableNameSuffixHash: true}
