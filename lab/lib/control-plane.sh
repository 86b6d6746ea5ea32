# shellcheck shell=bash
# What the control host runs: the cluster's bridge, etcd and the Kubernetes control plane.

control_daemon() { # PROGRAM ARGUMENT...
  supervise "$LAB/control/$1.log" "$LAB/control/$1.pid" "$@"
}

api_is_ready() {
  kubectl --kubeconfig="$LAB/admin.conf" --cache-dir="$LAB/kubectl-cache" --request-timeout=10s get --raw /readyz
}

# As on GKE, a pod of a critical priority class needs a quota for that class.
admission_config() {
  cat <<END
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: ResourceQuota
  configuration:
    apiVersion: apiserver.config.k8s.io/v1
    kind: ResourceQuotaConfiguration
    limitedResources:
    - resource: pods
      matchScopes:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
END
}

run_control_plane() {
  local extra_flags client_flags=(--kubeconfig="$LAB/admin.conf" --leader-elect=false --secure-port=0)
  read -ra extra_flags -d '' <<<"$LAB_APISERVER_FLAGS" || :

  ip link set lo up
  # Without an address of its own, a bridge changes it as nodes come and go.
  ip link add br0 address 02:00:0a:60:00:01 type bridge
  ip address add "$API_ADDRESS/16" dev br0
  ip link set br0 up
  echo 1 >/proc/sys/net/ipv4/ip_forward

  # In memory, etcd does not wait for a disk that builds keep busy.
  mkdir -p "$LAB/control/etcd"
  mount --no-mtab -t tmpfs -o mode=700 tmpfs "$LAB/control/etcd"
  # etcd 3.4 asks for this on arm64.
  supervise "$LAB/control/etcd.log" "$LAB/control/etcd.pid" ETCD_UNSUPPORTED_ARCH=arm64 \
    etcd --data-dir="$LAB/control/etcd"

  admission_config >"$LAB/control/admission.yaml"
  control_daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --bind-address="$API_ADDRESS" --advertise-address="$API_ADDRESS" --secure-port=443 \
    --service-cluster-ip-range=10.96.0.0/24 --allow-privileged --kubelet-preferred-address-types=InternalIP \
    --tls-cert-file="$PKI/apiserver.pem" --tls-private-key-file="$PKI/apiserver.pem" \
    --client-ca-file="$PKI/ca.crt" --token-auth-file="$PKI/tokens.csv" \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
    --admission-control-config-file="$LAB/control/admission.yaml" \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$PKI/service-accounts.key" \
    --service-account-signing-key-file="$PKI/service-accounts.key" \
    --feature-gates="$FEATURE_GATES,MutatingAdmissionPolicy=true" \
    --runtime-config=admissionregistration.k8s.io/v1beta1=true \
    --runtime-config=certificates.k8s.io/v1beta1=true,certificates.k8s.io/v1alpha1/podcertificaterequests=true \
    "${extra_flags[@]}"
  wait_for 90 api_is_ready

  local periods=(--node-monitor-period=2s "--node-monitor-grace-period=$((20 * TIMEOUT_SCALE))s" --pvclaimbinder-sync-period=1s)
  [[ -z $DEFAULT_PERIODS ]] || periods=()
  control_daemon kube-controller-manager "${client_flags[@]}" --feature-gates="$FEATURE_GATES" \
    --root-ca-file="$PKI/ca.crt" --service-account-private-key-file="$PKI/service-accounts.key" \
    "${periods[@]}" --flex-volume-plugin-dir="$LAB/control/flex"
  control_daemon kube-scheduler "${client_flags[@]}"
  wait
}

# Runs in etcd's mount and PID namespaces, with the control host's folder as $0.
on_control() { nsenter --target "$(init_pid control)" --mount --pid -- sh -ec "$1" "$LAB/control"; } # SCRIPT

# A copy of a stopped etcd's folder is what a power cut would leave, which etcd can start from.
# shellcheck disable=SC2016
back_up_etcd() {
  on_control 'cd "$0"; kill -STOP "$(cat etcd.pid)"; trap "kill -CONT $(cat etcd.pid)" EXIT; rm -rf backup; cp -a --sparse=always etcd backup'
}

# As Kubernetes' manual asks, its own components are started again. The revision is not raised.
# shellcheck disable=SC2016
restore_etcd() {
  local node
  [[ -d $LAB/control/backup ]] || die "there is no backup; run 'lab back-up'"
  on_control 'cd "$0"; kill -STOP $(cat etcd.pid kube-*.pid); rm -r etcd/member; cp -a backup/member etcd; kill -KILL $(cat etcd.pid kube-*.pid)'
  wait_for 90 api_is_ready_from_outside
  for node in $(node_names); do is_halted "$node" || restart_kubelet "$node"; done
}

api_is_ready_from_outside() { in_cluster kubectl --request-timeout=10s get --raw /readyz; }
