# The component `live`, for Kubernetes 1.34 and 1.35 with the feature gate MutatingAdmissionPolicy.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
- ../live
patches:
- target: {group: admissionregistration.k8s.io, kind: MutatingAdmissionPolicy.*}
  patch: |
    - {op: replace, path: /apiVersion, value: admissionregistration.k8s.io/v1beta1}
