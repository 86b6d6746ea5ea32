apiVersion: v1
kind: ServiceAccount
metadata:
  name: backups
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: backups
rules:
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [create, get, list, watch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: backups
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: backups}
subjects:
- {kind: ServiceAccount, name: backups}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: backups
spec:
  schedule: 0 3 * * *
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: backups
          restartPolicy: Never
          containers:
          - name: snapshot
            # Any image with sh and kubectl will do.
            image: docker.io/alpine/kubectl:1.34.1
            env:
            - {name: KEEP, value: "7"}
            command:
            - sh
            - -ec
            - |
              new=$(kubectl create -o name -f - <<END
              apiVersion: snapshot.storage.k8s.io/v1
              kind: VolumeSnapshot
              metadata: {generateName: data-, labels: {backup: data}}
              spec:
                volumeSnapshotClassName: off-node
                source: {persistentVolumeClaimName: data}
              END
              )
              # An old snapshot goes only when the new one is whole, and one that failed never counts as kept.
              kubectl wait "$new" --for jsonpath='{.status.readyToUse}'=true --timeout 6h || { kubectl delete "$new"; exit 1; }
              kubectl get volumesnapshots -l backup=data --sort-by .metadata.creationTimestamp \
                -o jsonpath='{range .items[?(@.status.readyToUse==true)]}{.metadata.name}{"\n"}{end}' |
                head -n "-$KEEP" | while read -r old; do kubectl delete volumesnapshot "$old"; done
